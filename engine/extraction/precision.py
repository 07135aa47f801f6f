"""What `--precision auto` becomes for a new cache: float32 on a CPU, and on a GPU what a trial allows.

The trial runs 64 training inputs of each dataset in float32 and in half precision, and compares the features.
Probes standardise each column, so an error counts against the column's standard deviation over the inputs.
The norm of the error would hide a column whose values are large and nearly alike.

Only this trial can see an overflow that a bounded function, such as ReLU6, has made finite again.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from tunnelprobe.backbones.backbone import Backbone
from tunnelprobe.backbones.tracing.plan import LayerPlan
from tunnelprobe.cache.number_formats import ROUNDING_SHARE, live_columns
from tunnelprobe.data.dataset import SourceDataset
from tunnelprobe.data.encoders.batches import DecodedBatch
from tunnelprobe.data.encoders.encoder import Encoder
from tunnelprobe.devices import has_bfloat16
from tunnelprobe.errors import InputError
from tunnelprobe.extraction.features import Forward, layer_columns, open_forward, replaying_source
from tunnelprobe.extraction.options import ExtractOptions
from tunnelprobe.extraction.planning import encoder_for, sample_rows

_log = logging.getLogger(__name__)

_TRIAL_ROWS = 64
_FEWEST_ROWS = 8  # fewer say too little of a column's deviation
_DENSE_SHARE = 0.25  # a column that is non-zero in a smaller share of the rows is too sparse to judge alone
_FLOAT32_NOISE = 1e-6  # a deviation under this share of a column's magnitude is float32's own rounding
_FIRST_WITH_TENSOR_CORES = 7  # the major number of CUDA's compute capability
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class TrialInputs:
    """Some real inputs of one dataset, decoded on the host, and the encoder that decoded them."""

    encoder: Encoder
    batches: Sequence[DecodedBatch]

    @property
    def rows(self) -> list[int]:
        """The readable rows, in ascending order."""
        rows = []
        for batch in self.batches:
            rows += batch.rows.tolist()
        return rows


@dataclass(frozen=True)
class PrecisionChoice:
    """The precision that `auto` became and, if there was a trial, a note that says why."""

    precision: str
    note: str | None = None

    def announce(self) -> None:
        """Log the note. A worker leaves this to the process that the user watches."""
        if self.note is not None:
            _log.info("%s", self.note)


def draw_trial_inputs(
    backbone: Backbone, plan: LayerPlan, sources: Mapping[str, SourceDataset], options: ExtractOptions
) -> Iterator[TrialInputs]:
    """Yield a sample of each dataset's training rows, spread over its classes."""
    for name, source in sources.items():
        encoder = encoder_for(name, source, backbone, plan.family, options)
        train = source.splits["train"]
        rows = sorted(sample_rows(train, _TRIAL_ROWS))
        batches = encoder.decode(train, rows, loader="torch", device=_CPU, batch_size=len(rows))
        yield TrialInputs(encoder, list(batches))


def choose_precision(
    backbone: Backbone,
    plan: LayerPlan,
    samples: Iterable[TrialInputs],
    device: torch.device,
    batch_size: int | None,
    device_map: str | None = None,
) -> PrecisionChoice:
    """Return the first half precision that agrees with float32 on every sample, or else float32.

    `samples` are read only if the device has a half precision.
    """
    candidates = _half_precisions(device)
    if not candidates:
        return PrecisionChoice("float32")
    with open_forward(
        backbone,
        plan,
        device=device,
        precision="float32",
        batch_size=batch_size,
        device_map=device_map,
        is_trial=True,
    ) as forward:
        trial = PrecisionTrial(forward, samples)
        objections = []
        for precision in candidates:
            objection = trial.objection(precision)
            if objection is None:
                note = f"A trial in {precision} agrees with float32, so it is used."
                return PrecisionChoice(precision, note)
            if objection not in objections:
                objections.append(objection)
    return PrecisionChoice("float32", f"The forward pass stays in float32. {' '.join(objections)}")


def _half_precisions(device: torch.device) -> list[str]:
    """Return the half precisions that the device is faster in, the finest first."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] < _FIRST_WITH_TENSOR_CORES:
        return []
    return ["float16", "bfloat16"] if has_bfloat16(device) else ["float16"]


class PrecisionTrial:
    """The float32 features of some samples, which those in other precisions are compared with."""

    def __init__(self, forward: Forward, samples: Iterable[TrialInputs]) -> None:
        self._forward = forward
        self._samples = [sample for sample in samples if len(sample.rows) >= _FEWEST_ROWS]
        self._exact_features = [self._features(sample, "float32") for sample in self._samples]

    def objection(self, precision: str) -> str | None:
        """Return a sentence on why the precision will not do, or None if it agrees with float32."""
        if not self._samples:
            return f"A trial needs {_FEWEST_ROWS} readable training rows."
        for sample, exact in zip(self._samples, self._exact_features, strict=True):
            try:
                rough = self._features(sample, precision)
            except InputError:
                return f"The model does not run in {precision}."
            if exact is None or rough is None:
                return f"In {precision}, some features are not finite."
            layer, share = worst_layer(rough, exact, self._forward.widths)
            if share > ROUNDING_SHARE:
                return f"In {precision}, a feature of {layer} is off by {share:.0%} of its deviation."
        return None

    def _features(self, sample: TrialInputs, precision: str) -> NDArray[np.float64] | None:
        """Return a sample's features, rows × total width, or None if any overflowed or is not finite."""
        forward = self._forward.with_precision(precision)
        source = replaying_source(sample.batches)
        rows = range(sample.rows[-1] + 1)
        parts = []
        with closing(forward.batches(sample.encoder, source, rows, block_rows=_TRIAL_ROWS)) as batches:
            for batch in batches:
                if batch.n_redone:
                    return None
                parts.append(batch.features.cpu().numpy())
        features = np.concatenate(parts, dtype=np.float64)
        return features if np.isfinite(features).all() else None


def worst_layer(
    rough: NDArray[np.float64], exact: NDArray[np.float64], widths: Mapping[str, int]
) -> tuple[str, float]:
    """Return the layer with the column whose error is the largest share of its deviation, and that share.

    `rough` and `exact` are rows × total width, in half precision and in float32.
    """
    shares = {}
    for layer, columns in layer_columns(widths).items():
        shares[layer] = _largest_error_share(rough[:, columns], exact[:, columns])
    worst = max(shares, key=lambda layer: shares[layer])
    return worst, shares[worst]


def _largest_error_share(rough: NDArray[np.float64], exact: NDArray[np.float64]) -> float:
    """Return the largest ratio of a column's error to its deviation in one layer, less constant columns.

    The error includes any shift of the mean, since a cache's features may meet others made in float32.
    """
    spread = exact.std(axis=0)
    spread[spread <= _FLOAT32_NOISE * np.abs(exact).max(axis=0)] = 0
    live = live_columns(spread)
    if not live.any():
        return 0.0
    # A few rows say little of a unit that is seldom active, so it is held to the layer's median deviation.
    is_sparse = (exact != 0).mean(axis=0) < _DENSE_SHARE
    scale = np.where(is_sparse, np.maximum(spread, np.median(spread[live])), spread)
    error = np.sqrt(np.square(rough - exact).mean(axis=0))
    return float((error[live] / scale[live]).max())
