"""Whether backbones were probed on the same rows of a dataset. Its name alone does not say so."""

from collections.abc import Iterator

import polars as pl

from tunnelprobe.analysis.recipes import IS_SHUFFLED
from tunnelprobe.errors import some_of

_PROBLEM = ["dataset", "target", "task", "folds", "test_on"]
_TELLING = ["n_test", "test_rows", "kept_labels", "n_train", "train_rows"]


def _sides(cases: pl.DataFrame, name: str) -> str | None:
    """The backbones that a column sets against one another, if it does."""
    known = cases.drop_nulls(name)
    if known[name].n_unique() < 2 or known["backbone"].n_unique() < 2:
        return None
    return " against ".join(
        some_of(side["backbone"].unique(maintain_order=True), 3)
        + (f" ({side[name][0]:,} rows)" if name.startswith("n_") else "")
        for side in known.partition_by(name)[:3]
    )


def other_test_rows(cases: pl.DataFrame) -> str | None:
    """Of one dataset's backbones. Where rows have no names, only their labels can tell."""
    names = ["n_test", "test_rows", *["kept_labels"] * cases["test_rows"].has_nulls()]
    return next(filter(None, (_sides(cases, name) for name in names)), None)


def other_train_rows(cases: pl.DataFrame) -> str | None:
    return _sides(cases.filter(pl.col("shots").is_null()), "n_train") or _sides(cases, "train_rows")


def mixed_rows(cases: pl.DataFrame) -> Iterator[str]:
    """A sentence for each dataset whose name stands for other rows from one backbone to the next."""
    differ = pl.any_horizontal(pl.col(_TELLING).drop_nulls().n_unique().over(_PROBLEM) > 1)
    said = set()
    for part in cases.filter(~IS_SHUFFLED).filter(differ).partition_by(_PROBLEM):
        name, tested, trained = part["dataset"][0], other_test_rows(part), other_train_rows(part)
        name = part["test_on"][0] or name if tested else name
        if (tested or trained) and name not in said:
            said.add(name)
            yield (
                f'"{name}" has different {"test" if tested else "training"} rows for {tested or trained}, so '
                "their scores are not like for like. Extract it with the same source, --seed and --per-class "
                "for each, or give each version its own name."
            )
