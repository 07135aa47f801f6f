"""The encoder of texts: a tokenizer's ids, cut at `max_length`."""

import json
import textwrap
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

from tunnelprobe.data.dataset import ImageSplit, RawImage
from tunnelprobe.data.encoder import Extent, Inputs
from tunnelprobe.data.interface import Interface
from tunnelprobe.data.limits import MAX_CHARACTERS
from tunnelprobe.data.loading import Decoded
from tunnelprobe.data.modalities import TEXT
from tunnelprobe.data.sequences import Example, Examples, SequenceEncoder
from tunnelprobe.errors import Flag, InputError, warn
from tunnelprobe.files import decode_text, fingerprint
from tunnelprobe.fonts import plain_font
from tunnelprobe.progress import without_notes

# They begin alike, which shows whether a first token sees those after it.
_SAMPLES = (
    "the river rose all night, and by morning the old bridge had gone with the road and half the mill",
    "the shop is shut",
    "the train to the coast leaves at nine",
)
_SAMPLE_TOKENS = (17, 5, 7)
_TRIAL_TEXTS = ("the", *_SAMPLES[::-1], " ".join(_SAMPLES * 16))  # from one token to over 512
_ODD_TEXT = " Two  Cafés\tcost 1,234.50 €\n東京 ﬁn 🙂"
_WINDOW_CHARACTERS = 1 << 18
_MAX_WINDOW, _MAX_PADDED_TOKENS = 4096, 1 << 22
# A tokenizer keeps the limit of its last call, and trial inputs are made while a thread reads ahead.
_TOKENISING = threading.Lock()


@dataclass(frozen=True)
class TextEncoder(SequenceEncoder):
    modality = TEXT

    def padding(self, name: str) -> float:
        """RoBERTa counts positions by its padding id. Where there is none, as in GPT-2, any id will do."""
        return (self.processor.pad_token_id or 0) if name == "input_ids" else 0

    def encode(self, raws: Iterable[RawImage | OSError]) -> list[Example | OSError]:
        found: list[Example | OSError] = []
        for chunk in _chunks(map(_text, raws)):
            examples = iter(self._tokenised([one for one in chunk if isinstance(one, str)], self.max_length))
            found += [next(examples) if isinstance(one, str) else one for one in chunk]
        blank = OSError("the tokenizer finds nothing in it")
        n_special = self.processor.num_special_tokens_to_add()
        return [blank if isinstance(one, Example) and one.extent.real <= n_special else one for one in found]

    def _tokenised(self, texts: list[str], limit: int) -> list[Example]:
        """A text is known to be too long if it fills one place more than the limit."""
        examples = self._examples(texts, limit + 1)
        long = [row for row, one in enumerate(examples) if one.extent.length > limit]
        for row, one in zip(long, self._examples([texts[row] for row in long], limit), strict=True):
            examples[row] = replace(one, cut=True)
        return examples

    def _examples(self, texts: list[str], limit: int) -> list[Example]:
        if not texts:
            return []
        with _TOKENISING:
            found = self.processor(texts, truncation=True, max_length=limit, return_attention_mask=True)
        return [
            Example(
                {name: np.array(values, np.int64) for name, values in zip(self.names, row, strict=True)},
                Extent(*[len(row[0])] * 3),
            )
            for row in zip(*(found[name] for name in self.names), strict=True)
        ]

    def samples(self, count: int) -> list[Example]:
        found = [
            self._examples([text], min(length, self.max_length))[0]
            for text, length in zip(_SAMPLES, _SAMPLE_TOKENS, strict=True)
        ]
        return [found[row % len(found)] for row in range(count)]

    def window(self, split: ImageSplit) -> int:
        lengths = []
        for row in range(0, len(split), 1 + len(split) // 8):
            with suppress(OSError):
                lengths.append(min(len(self.content(split.read(row))), 4 * self.max_length))
        rows = _WINDOW_CHARACTERS // (1 + sum(lengths) // max(1, len(lengths)))
        rows = max(16, min(rows, _MAX_WINDOW, _MAX_PADDED_TOKENS // self.max_length))
        return 1 << (rows.bit_length() - 1)

    def refusal(self, cause: str) -> tuple[object, ...]:
        return (
            f"fails on a batch of {' and '.join(self.names)} ({cause}). It must take one batch × tokens "
            "tensor of ids, from its own ", Flag("tokenizer"), ".",
        )  # fmt: skip

    def inspect(self, name: str, split: ImageSplit, sample: Iterable[Decoded]) -> None:
        unknown = self.processor.unk_token_id
        ids = [one.arguments["input_ids"] for batch in sample for one in batch.values]
        if (
            ids
            and unknown != self.processor.eos_token_id
            and (share := np.mean(np.concatenate(ids) == unknown)) > 0.2
        ):
            warn(
                f"{name}: the tokenizer does not know {share:.0%} of a sample's tokens. Check the texts' "
                "encoding, and that the model is for their language."
            )

    def picture(self, values: Example) -> Image.Image:
        text = self.processor.decode(values.arguments["input_ids"][:100])
        card = Image.new("RGB", (128, 128), "white")
        ImageDraw.Draw(card).multiline_text(
            (3, 2), textwrap.fill(text, 21), "black", plain_font(10), spacing=2
        )
        return card

    def interface(self) -> Interface:
        """The mask is an argument even if the model takes none, since pooling needs it."""
        names = tuple(dict.fromkeys(["input_ids", "attention_mask", *self.names]))
        pad_id = int(self.padding("input_ids"))

        def trial(count: int) -> tuple[Examples, tuple[torch.Tensor, ...]]:
            values = Examples(self._examples(list(islice(cycle(_TRIAL_TEXTS), count)), self.max_length))
            own = dict(zip(self.names, self.collate([values]).arguments, strict=True))
            lengths = torch.tensor([one.extent.length for one in values])
            own["attention_mask"] = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
            return values, tuple(own[name] for name in names)

        def inputs(*arguments: torch.Tensor) -> Inputs:
            given = dict(zip(names, arguments, strict=True))
            mask = given["attention_mask"] > 0
            torch._assert_async((mask == mask.cumprod(1)).all(), "Pad the texts on the right.")
            return Inputs(tuple(given[name] for name in self.names), mask, self.names[1:])

        files = {"tokenizer.json": self._rules(pad_id)} if self.processor.is_fast else {}
        steps = [
            f"Tokenise with the model's tokenizer ({self.origins['processor']}), adding its special tokens.",
            f"Cut each text to {self.max_length} tokens, on the {self.processor.truncation_side}.",
            f"Pad on the right with the id {pad_id}. The mask is 1 at real tokens and 0 at padding.",
            *["tokenizer.json does all of this, in the library tokenizers."] * len(files),
        ]
        preparation = {"steps": steps, "max_length": self.max_length, "pad_id": pad_id}
        arguments = dict.fromkeys(names, "int64, batch × tokens")
        return Interface(arguments, preparation, inputs, trial, any_length=True, files=files)

    def _rules(self, pad_id: int) -> str:
        rules = deepcopy(self.processor.backend_tokenizer)
        rules.enable_truncation(self.max_length, direction=self.processor.truncation_side)
        rules.enable_padding(direction="right", pad_id=pad_id, pad_token=rules.id_to_token(pad_id))
        return str(rules.to_str())


def tokenizer_hash(tokenizer: Any) -> str:
    """Covers its vocabulary and rules, and not where it is from or how it was last called."""
    rules = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {}
    parts = ("normalizer", "pre_tokenizer", "model", "post_processor", "added_tokens")
    found = tokenizer([_ODD_TEXT, *_SAMPLES])["input_ids"]
    return fingerprint(
        [
            [rules.get(part) for part in parts],
            {} if rules else tokenizer.get_vocab(),
            found,
            tokenizer.truncation_side,
        ]
    )


def _text(raw: RawImage | OSError) -> str | OSError:
    """A file loses the space around its text, as a cell of a CSV file does."""
    if isinstance(raw, OSError):
        return raw
    too_long = OSError(f"it is over the limit of {MAX_CHARACTERS:,} characters")
    if isinstance(raw, bytes):
        if len(raw) > 4 * (MAX_CHARACTERS + 1):
            return too_long
        try:
            with without_notes():
                raw = decode_text(raw, "it").strip()
        except InputError:
            return OSError("it is not text in UTF-8, UTF-16 or Windows-1252")
        if "\0" in raw:
            return OSError("it holds binary data, and no text")
    assert isinstance(raw, str)
    if len(raw) > MAX_CHARACTERS:
        return too_long
    return raw.encode(errors="replace").decode() if raw.strip() else OSError("it is empty")


def _chunks(texts: Iterable[str | OSError]) -> Iterator[Sequence[str | OSError]]:
    """A tokenizer holds all of a text's tokens before it cuts them, so long texts go a few at a time."""
    chunk, characters = [], 0
    for text in texts:
        chunk.append(text)
        characters += len(text) if isinstance(text, str) else 0
        if characters > _WINDOW_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    yield chunk
