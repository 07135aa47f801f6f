"""The options that say how a source is read, and which of its rows are kept."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from tunnelprobe.data.modalities import IMAGE, Modality
from tunnelprobe.files import PathLike
from tunnelprobe.kinds import COUNT, MARKS, NAMES, PATH, SEED, TEXT, Kind
from tunnelprobe.names import as_names
from tunnelprobe.options import Option, ProtocolOptions


def _classes(given: Any) -> int | tuple[str, ...]:
    if isinstance(given, str) and given.isdecimal():
        given = int(given)
    found: int | tuple[str, ...] = (NAMES if hasattr(given, "__len__") else COUNT).read(given)
    return found


_CLASSES = Kind("a count or a list of names", "N|NAME,...", _classes, plural=True)


@dataclass(frozen=True, kw_only=True)
class SourceOptions(ProtocolOptions):
    """`extract` and `train` share these."""

    title = "Data"

    input_column: Annotated[
        str | None, Option(TEXT, "A table's column of inputs. Default: path or text.")
    ] = None
    label_column: Annotated[str | None, Option(TEXT, "A table's column of classes. Default: label.")] = None
    column_names: Annotated[
        str | Sequence[str] | None, Option(NAMES.named("NAME,..."), "The columns of a table with no header.")
    ] = None
    missing: Annotated[
        str | Sequence[str | float] | None,
        Option(MARKS, "Leave out rows with these labels, such as NA,-1. '' says that all are classes."),
    ] = None
    root: Annotated[
        PathLike | None, Option(PATH.named("DIR"), "Where a table's files lie. Default: beside it.")
    ] = None
    group: Annotated[
        str | None,
        Option(
            TEXT.named("COLUMN|none"),
            "Rows that share it stay on one side of a drawn split. Default: a column such as patient_id.",
        ),
    ] = None
    per_class: Annotated[int | None, Option(COUNT, "Keep N training rows of each class.")] = None
    test_per_class: Annotated[int | None, Option(COUNT, "Keep N test rows of each class.")] = None
    classes: Annotated[
        int | str | Sequence[str] | None, Option(_CLASSES, "Keep N classes drawn at random, or these.")
    ] = None

    @property
    def missing_marks(self) -> tuple[str, ...] | None:
        return None if self.missing is None else tuple(MARKS.read(self.missing))

    @property
    def named_classes(self) -> tuple[str, ...]:
        return () if isinstance(self.classes, int) else tuple(as_names(self.classes))


@dataclass(frozen=True, kw_only=True)
class DataOptions(SourceOptions):
    seed: Annotated[int, Option(SEED, "Seeds subsets and splits, and weights unless --init-seed does.")] = 0


@dataclass(frozen=True, kw_only=True)
class SourceRequest(DataOptions):
    """The options, and what the backbone reads."""

    modality: Modality = IMAGE

    @property
    def texts_column(self) -> str | None:
        """The name of a table's column of texts, if the backbone reads texts."""
        return self.input_column or self.modality.keys[0] if self.modality.name == "text" else None
