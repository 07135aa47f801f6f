"""`bench extract --texts`: `extract` beside a transformers loop over `output_hidden_states`.

The loop is timed on the texts in file order, sorted by length, and for float32 on a CPU also with oneDNN's
linear layers. Each gets its best batch size. In a half precision the loop has all its weights in that type,
as `from_pretrained(dtype=...)` gives them. The methods alternate, and each time is the median of three. No
time includes loading the model. These columns need a word:

- `speedup` is over the loop in file order.
- `over_sorted` is the speedup over the fastest of the loops that sort.
- `error` is the largest relative difference of a layer from that of the loop in file order.
"""

import tempfile
import time
import warnings
from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch import nn

from tunnelprobe.backbones.backbone import Backbone
from tunnelprobe.backbones.loading.load import load_backbone
from tunnelprobe.bench.extraction.agreement import largest_relative_error
from tunnelprobe.cache.reading import open_cache
from tunnelprobe.data.encoders.texts import TextEncoder
from tunnelprobe.data.modalities import TEXT
from tunnelprobe.data.sources.unlabelled import list_unlabelled
from tunnelprobe.devices import exact_float32, resolve_device
from tunnelprobe.errors import Flag, InputError
from tunnelprobe.extraction.run import extract
from tunnelprobe.files import PathLike
from tunnelprobe.progress import Progress, Tally, without_notes

DEFAULT_MODEL = "hf:sentence-transformers/all-MiniLM-L6-v2"

# The names of the methods in the table.
IN_ORDER = "transformers, in file order"
SORTED = "transformers, sorted by length"
ONEDNN = "the same, after to_mkldnn"
OURS = "extract"

_FEWEST_TEXTS = 8
_N_WARM_UP_TEXTS = 64
_N_ROUNDS = 3
_BATCH_SIZES = {"cpu": (8, 16, 32, 64, 128), "cuda": (128, 256, 512, 1024)}
_N_TRIAL_BLOCKS = 6  # a loop's batch size is chosen on about this many blocks of the largest size

TextFeatures = NDArray[Any]  # (layers, texts, width)


def bench_texts(
    table: PathLike, model: str | None, precision: str, device_name: str, progress: Progress | None
) -> pl.DataFrame:
    """Time every method on the texts of a table, and return a row for each."""
    device = resolve_device(device_name)
    texts = _read_texts(table)
    backbone = load_backbone(model or DEFAULT_MODEL, modality=TEXT.name)
    backbone.module.to(device)
    peer_model = _copy_in_precision(backbone.module, precision)
    peers = [IN_ORDER, SORTED]
    if device.type == "cpu" and precision == "float32" and torch.backends.mkldnn.is_available():
        peers.append(ONEDNN)
    n_runs = len(peers) + (len(peers) + 1) * _N_ROUNDS
    tally = Tally(progress, "bench extract", n_runs, "runs")

    with tempfile.TemporaryDirectory() as scratch, without_notes(), warnings.catch_warnings(action="ignore"):
        folder = Path(scratch)
        methods: dict[str, _TransformersLoop | _OurExtraction] = {}
        for name in peers:
            module = _with_onednn(peer_model) if name == ONEDNN else peer_model
            methods[name] = _TransformersLoop(backbone, module, texts, folder, by_length=name != IN_ORDER)
            tally.add()
        _OurExtraction(backbone, texts[:_N_WARM_UP_TEXTS], device, precision, folder / "warm-up.csv").run()
        methods[OURS] = _OurExtraction(backbone, texts, device, precision, folder / "texts.csv")

        times: dict[str, list[float]] = {name: [] for name in methods}
        features = {}
        for _ in range(_N_ROUNDS):
            for name, method in methods.items():
                start = time.perf_counter()
                method.run()
                times[name].append(time.perf_counter() - start)
                features[name] = method.last_features()
                tally.add()

    rates = {name: len(texts) / median(times[name]) for name in methods}
    best_sorted_rate = max(rates[name] for name in peers if name != IN_ORDER)
    rows = []
    for name, method in methods.items():
        rows.append(
            {
                "method": name,
                "precision": precision,
                "settings": method.settings,
                "texts_per_s": rates[name],
                "speedup": rates[name] / rates[IN_ORDER],
                "over_sorted": rates[name] / best_sorted_rate,
                "error": largest_relative_error(features[name], features[IN_ORDER]),
            }
        )
    return pl.DataFrame(rows)


def _read_texts(table: PathLike) -> list[str]:
    """Return the texts of a table that are not empty. Raise InputError if they are too few to time."""
    rows = list_unlabelled(Path(table), TEXT)
    texts = []
    for row in range(len(rows)):
        text = rows.read(row)
        if isinstance(text, str) and text:
            texts.append(text)
    if len(texts) < _FEWEST_TEXTS:
        raise InputError(
            Flag("texts"), f" {table} has too few to time. Give a table of {_FEWEST_TEXTS} or more."
        )
    return texts


def _copy_in_precision(module: nn.Module, precision: str) -> nn.Module:
    """Return a copy of a model for evaluation, with every parameter in this precision."""
    copy = deepcopy(module).eval()
    for parameter in copy.parameters():
        parameter.data = parameter.data.to(getattr(torch, precision))
    return copy


def _with_onednn(module: nn.Module) -> nn.Module:
    """Return a copy of a float32 model whose linear layers are oneDNN's."""
    from torch.utils.mkldnn import to_mkldnn  # it warns on import

    converted: nn.Module = to_mkldnn(deepcopy(module))
    return converted


class _TransformersLoop:
    """The usual script: tokenise a batch with padding, and take each hidden state's mean over real tokens.

    Making one runs the trials that choose its batch size.
    """

    def __init__(
        self,
        backbone: Backbone,
        model: nn.Module,
        texts: Sequence[str],
        folder: Path,
        *,
        by_length: bool,
    ) -> None:
        """`model` runs in the place of the backbone's module, with the backbone's tokenizer."""
        assert isinstance(backbone.encoder, TextEncoder)
        self._texts = texts
        self._device = backbone.device
        self._folder = folder
        self._by_length = by_length
        self._call_options = backbone.call_options
        self._model = model
        tokenizer = backbone.encoder.processor
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        self._tokenize = partial(tokenizer, truncation=True, max_length=backbone.encoder.max_length)
        self._batch_size = self._fastest_batch_size()
        self.settings = f"batch {self._batch_size}"

    def run(self) -> None:
        """Compute the features of all the texts, put them back in file order, and save them."""
        order = self._order()
        features = self._embed([self._texts[row] for row in order], self._batch_size)
        self._last_features = features[:, order.argsort()]
        np.save(self._folder / "peer.npy", self._last_features)

    def last_features(self) -> TextFeatures:
        """Return the features of the last run."""
        return self._last_features

    def _order(self) -> NDArray[np.int64]:
        """Return the order in which the texts are batched: that of the file, or the longest first."""
        if not self._by_length:
            return np.arange(len(self._texts))
        token_ids = self._tokenize(list(self._texts))["input_ids"]
        return np.argsort([-len(ids) for ids in token_ids], kind="stable")

    def _embed(self, texts: Sequence[str], batch_size: int) -> TextFeatures:
        """Return the mean of each hidden state over each text's tokens."""
        batches = []
        with torch.inference_mode(), exact_float32():
            for start in range(0, len(texts), batch_size):
                tokens = self._tokenize(
                    texts[start : start + batch_size], padding=True, padding_side="right", return_tensors="pt"
                )
                ids = tokens["input_ids"].to(self._device)
                mask = tokens["attention_mask"].to(self._device)
                output = self._model(
                    ids, attention_mask=mask, output_hidden_states=True, **self._call_options
                )
                token_weights = (mask / mask.sum(1, keepdim=True))[:, None]  # (texts, 1, tokens)
                token_weights = token_weights.to(output.hidden_states[0].dtype)
                means = [(token_weights @ state)[:, 0] for state in output.hidden_states]
                batches.append(torch.stack(means))
        return torch.cat(batches, 1).float().cpu().numpy()

    def _fastest_batch_size(self) -> int:
        """Try each batch size twice on a sample of the texts, and return the one with the fastest trial."""
        sizes = _BATCH_SIZES[self._device.type]
        sample = self._sample_blocks(max(sizes))

        def trial_seconds(batch_size: int) -> float:
            """Return the seconds that the sample takes at this batch size."""
            start = time.perf_counter()
            self._embed(sample, batch_size)
            return time.perf_counter() - start

        return min([*sizes, *sizes], key=trial_seconds)

    def _sample_blocks(self, block_size: int) -> list[str]:
        """Return a few evenly spaced blocks of texts, each of which would be batched together in a run."""
        order = self._order()
        step = max(block_size, len(order) // _N_TRIAL_BLOCKS)
        sample = []
        for start in range(0, max(len(order) - block_size, 1), step):
            for row in order[start : start + block_size]:
                sample.append(self._texts[row])
        return sample


class _OurExtraction:
    """The whole of `extract`: reading the table, the trial passes, tokenising, the model and the cache."""

    settings = "its own"

    def __init__(
        self, backbone: Backbone, texts: Sequence[str], device: torch.device, precision: str, table: Path
    ) -> None:
        """Write the texts to `table` as a dataset of two classes, with the last quarter as test."""
        self._backbone = backbone
        self._device = device
        self._precision = precision
        self._table = table
        row = pl.int_range(pl.len())
        split = pl.when(row < len(texts) * 3 // 4).then(pl.lit("train")).otherwise(pl.lit("test"))
        pl.DataFrame({"text": texts}).with_columns(label=row % 2, split=split).write_csv(table)

    def run(self) -> None:
        """Extract the texts into a new cache."""
        self._cache = Path(tempfile.mkdtemp(dir=self._table.parent)) / "cache.zarr"
        data = {"texts": self._table}
        extract(self._backbone, data, self._cache, device=str(self._device), precision=self._precision)

    def last_features(self) -> TextFeatures:
        """Read the features of the last run from its cache."""
        cache = open_cache(self._cache)
        dataset = cache.dataset("texts")
        layers = []
        for layer in cache.layers:
            train = dataset.split("train").features(layer).read()
            test = dataset.split("test").features(layer).read()
            layers.append(np.concatenate([train, test]))
        return np.stack(layers)
