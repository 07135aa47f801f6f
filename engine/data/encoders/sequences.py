"""What the encoders of texts and of clips share: rows of any length, read ahead and padded on the right.

A subclass turns each raw input into an `EncodedRow`. Rows stay apart, as NumPy arrays, until `collate` pads
them, so that the caller can first sort them by length.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray

from tunnelprobe.data.dataset import RawInput, SourceSplit, digest
from tunnelprobe.data.encoders.batches import DecodedBatch, loader_threads, read_ahead, spans_of
from tunnelprobe.data.encoders.encoder import Extent, Inputs
from tunnelprobe.data.limits import UnsuitedInputError
from tunnelprobe.data.modalities import Modality
from tunnelprobe.options.protocols import Conventions

PICTURE_SIDE = 128  # in pixels, of the picture that `--dry-run` draws of a text or a clip
_MOST_PADDED_POSITIONS = 1 << 22  # in one call of `collate`
_BATCH_SIZE = 32


@dataclass(frozen=True)
class EncodedRow:
    """One row's arguments of a forward pass, by name. Those that vary in length do so on their first axis."""

    arguments: Mapping[str, NDArray[Any]]
    extent: Extent
    cut: bool = False  # True if the input was longer than `max_length`


@dataclass(frozen=True)
class EncodedRows:
    """The `values` of a decoded batch of sequences. Like a tensor, it is indexed by a slice or by a list."""

    rows: Sequence[EncodedRow]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[EncodedRow]:
        return iter(self.rows)

    def __getitem__(self, picked: slice | list[int]) -> "EncodedRows":
        if isinstance(picked, slice):
            return EncodedRows(self.rows[picked])
        return EncodedRows([self.rows[position] for position in picked])

    @property
    def nbytes(self) -> int:
        """The memory that the rows' arguments take, under the name that a tensor has for it."""
        total = 0
        for row in self.rows:
            total += sum(values.nbytes for values in row.arguments.values())
        return total


@dataclass(frozen=True)
class SequenceEncoder(ABC):
    """The base of the encoders of texts and of clips. `Encoder` says more about its methods."""

    modality: ClassVar[Modality]
    varies_in_length: ClassVar[bool] = True
    reads_tokens: ClassVar[bool] = False
    size_option: ClassVar[str] = "max_length"
    image_size: ClassVar[None] = None

    processor: Any = field(compare=False, repr=False)  # transformers' tokenizer or feature extractor
    processor_hash: str  # stands for the processor in identities and comparisons
    max_length: int
    names: tuple[str, ...]  # of the arguments that the model is given, the main one first
    origins: Mapping[str, str] = field(compare=False)

    @abstractmethod
    def encode(self, raws: Iterable[RawInput | OSError]) -> list[EncodedRow | OSError]:
        """Return each input encoded, or the error that says why it cannot be. An error is passed on."""

    @abstractmethod
    def samples(self, count: int) -> list[EncodedRow]:
        """Return the rows of `example`. The first is the longest, and the second is far shorter."""

    @abstractmethod
    def window(self, split: SourceSplit) -> int:
        """Return how many rows to sort by length at once, a power of two."""

    def content(self, raw: RawInput, where: str = "") -> bytes:
        """Return the bytes that a row's digest covers."""
        if isinstance(raw, bytes):
            return raw
        return str(raw).encode(errors="backslashreplace")

    def padding_value(self, name: str) -> float:
        """Return the value that the argument `name` is padded with."""
        return 0

    @property
    def n_prompt_tokens(self) -> int:
        """How many tokens come before a text's own because of a prompt."""
        return 0

    def identity(self) -> dict[str, Any]:
        """Return all that decides the inputs, as JSON."""
        return {"input": self.modality.name, "processor": self.processor_hash, "max_length": self.max_length}

    def for_dataset(self, kind: str, conventions: Conventions, family: str | None) -> Self:
        """Return this same encoder, since no protocol prescribes anything for sequences."""
        return self

    def with_max_length(self, limit: int) -> Self:
        """Return the encoder that cuts sequences at another length."""
        return replace(self, max_length=limit)

    def batch_size(self, device: torch.device) -> int:
        """Return the default batch size, which is the same on every device."""
        return _BATCH_SIZE

    def digest(self, split: SourceSplit, row: int) -> bytes:
        """Return the hash of a row's content, without encoding it."""
        return split.row_digest(row, self.content)

    def decode(
        self, split: SourceSplit, rows: Sequence[int], *, loader: str, device: torch.device, batch_size: int
    ) -> Generator[DecodedBatch, None, None]:
        """Yield the rows in batches, each encoded in another thread while the one before it is used."""

        def begin(span: Sequence[int]) -> Callable[[], DecodedBatch]:
            return pool.submit(self._decode_span, split, span).result

        with loader_threads(1) as pool:  # a tokenizer serves one caller at a time
            yield from read_ahead(begin, spans_of(rows, batch_size), n_ahead=1)

    def _decode_span(self, split: SourceSplit, span: Sequence[int]) -> DecodedBatch:
        """Read, hash and encode the rows of one batch."""
        digests = dict.fromkeys(span, digest(b""))

        def read(row: int) -> RawInput | OSError:
            """Return a row's input, or the error of reading it, and note its digest."""
            try:
                raw = split.read(row)
                digests[row] = digest(self.content(raw))
            except OSError as error:
                return error
            return raw

        readable: dict[int, EncodedRow] = {}
        skipped: dict[int, str] = {}
        remedies: dict[int, tuple[object, ...]] = {}
        # `map` is lazy, so that the span's files are not all in memory at once.
        for row, result in zip(span, self.encode(map(read, span)), strict=True):
            if isinstance(result, UnsuitedInputError):
                remedies[row] = result.remedy
            if isinstance(result, OSError):
                skipped[row] = result.strerror or str(result)
            else:
                readable[row] = result
        return DecodedBatch(
            rows=np.array(list(readable), np.int64),
            values=EncodedRows(list(readable.values())),
            digests=digests,
            skipped=skipped,
            remedies=remedies,
            modality=self.modality,
            cut=frozenset(row for row, encoded in readable.items() if encoded.cut),
        )

    def portions(self, parts: Sequence[EncodedRows]) -> Iterator[Sequence[EncodedRows]]:
        """Yield the rows in runs, so that one long row does not have thousands of others padded to it."""
        run: list[EncodedRow] = []
        longest = 0
        for row in chain.from_iterable(parts):
            longest = max(longest, row.extent.positions)
            if run and (len(run) + 1) * longest > _MOST_PADDED_POSITIONS:
                yield [EncodedRows(run)]
                run = []
                longest = row.extent.positions
            run.append(row)
        yield [EncodedRows(run)]

    def collate(self, parts: Sequence[EncodedRows]) -> Inputs:
        """Return the inputs of one pass, with each row padded to the longest."""
        rows: list[EncodedRow] = []
        for part in parts:
            rows.extend(part)
        arguments = []
        for name in self.names:
            arrays = [row.arguments[name] for row in rows]
            arguments.append(_stack_padded(arrays, self.padding_value(name)))
        return Inputs.of_sequences(arguments, self.names[1:], [row.extent for row in rows])

    def padded(self, row: EncodedRow, extent: Extent) -> EncodedRow:
        """Return a row with padding on the right, up to that extent."""
        n_added = extent.length - row.extent.length
        arguments = {}
        for name, values in row.arguments.items():
            widths = [(0, n_added)] + [(0, 0)] * (values.ndim - 1)
            arguments[name] = np.pad(values, widths, constant_values=self.padding_value(name))
        return replace(row, arguments=arguments, extent=extent)

    def example(self, count: int) -> Inputs:
        """Return `count` rows for a trial pass."""
        return self.collate([EncodedRows(self.samples(count))])

    def padded_example(self, longest: Extent) -> Inputs:
        """Return `example(1)`, padded as it would be in a batch whose longest row has that extent."""
        (row,) = self.samples(1)
        extent = longest._replace(real=row.extent.real)
        return self.collate([EncodedRows([self.padded(row, extent)])])

    def is_longer_than(self, limit: int, raw: RawInput) -> bool:
        """Return whether an input would be cut if `max_length` were `limit`."""
        (row,) = self.with_max_length(limit).encode([raw])
        return not isinstance(row, OSError) and row.cut


def _stack_padded(arrays: Sequence[NDArray[Any]], padding_value: float) -> torch.Tensor:
    """Return arrays of length × ... as one tensor of rows × longest length × ..., padded on the right."""
    longest = max(map(len, arrays))
    stacked = np.full((len(arrays), longest, *arrays[0].shape[1:]), padding_value, arrays[0].dtype)
    for target, array in zip(stacked, arrays, strict=True):
        target[: len(array)] = array
    return torch.from_numpy(stacked)
