"""From a sound file, or samples with their rate, to mono samples at another rate."""

import io
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunnelprobe.data.dataset import RawImage
from tunnelprobe.data.limits import MAX_SECONDS
from tunnelprobe.extras import require

Samples = NDArray[np.float32]

_RATES = range(1000, 768_001)
_MAX_CHANNELS = 64
# libsndfile reads a WAV, AIFF or OGG file that ends early, and only notes that in its log.
_SHORTFALL = re.compile(r"(?:data|SSND) : (\d+) \(should be (\d+)\)")
_HALF_A_PAGE = re.compile("lacks an end-of-stream bit.*Junk after the last page", re.DOTALL)
_STREAMED = 0x7FFF0000  # a size from here up stands for "unknown"


def read_clip(raw: RawImage, rate: int, seconds: int) -> tuple[Samples, bool]:
    """The first `seconds`, and whether there was more. Raises OSError if the clip cannot be used."""
    samples, own_rate, cut = (
        _from_samples(raw, seconds) if isinstance(raw, Mapping) else _from_file(raw, seconds)
    )
    if not len(samples):
        raise OSError("it is empty")
    if not np.isfinite(samples).all():
        raise OSError("it has samples that are NaN or infinite")
    if samples.min() == samples.max():
        raise OSError(f"its first {seconds} s are silent" if cut else "it is silent")
    if own_rate != rate:
        import soxr

        samples = soxr.resample(samples, own_rate, rate)
    return samples[: seconds * rate], cut


def _check(frames: int, channels: int, rate: int) -> None:
    if rate not in _RATES or channels > _MAX_CHANNELS:
        raise OSError(f"it has {channels} channels at {rate} Hz, which is not a recording of sound")
    if frames > MAX_SECONDS * rate:
        raise OSError(f"it lasts {frames / rate:,.0f} s, over the limit of {MAX_SECONDS:,} s")


def _from_file(raw: RawImage, seconds: int) -> tuple[Samples, int, bool]:
    soundfile = require("sound", "A clip")
    assert isinstance(raw, bytes)
    if not raw:
        raise OSError("the file is empty")
    try:
        with soundfile.SoundFile(io.BytesIO(raw)) as file:
            rate, frames = file.samplerate, file.frames
            if _ends_early(file.extra_info):
                raise OSError("it is cut short")
            _check(frames, file.channels, rate)
            wanted = min(frames, seconds * rate)
            samples = file.read(wanted, "float32", always_2d=True).mean(axis=1)
            estimated = (
                file.format == "MP3" and b"Xing" not in raw[: 1 << 20] and b"Info" not in raw[: 1 << 20]
            )
            if len(samples) < wanted and not estimated:
                raise OSError("it is cut short")
            return samples, rate, frames > wanted == len(samples)
    except soundfile.LibsndfileError as error:
        cause = error.error_string.removeprefix("Error : ").rstrip(".")
        raise OSError(f"it is damaged, or is not WAV, FLAC, OGG or MP3 ({cause})") from error


def _ends_early(log: str) -> bool:
    sizes = _SHORTFALL.search(log)
    return bool(_HALF_A_PAGE.search(log) or (sizes and int(sizes[2]) + 1 < int(sizes[1]) < _STREAMED))


def samples_of(raw: Mapping[str, Any]) -> tuple[Samples, int]:
    """Frames × channels, with full scale at 1, and their rate."""
    try:
        values, rate = np.asarray(raw["array"]), int(raw["sampling_rate"])
        values = (
            values[:, None] if values.ndim == 1 else values.T if len(values) < values.shape[1] else values
        )
        if values.ndim != 2 or values.dtype not in (np.int16, np.int32, np.float16, np.float32, np.float64):
            raise ValueError(f"{values.dtype} of shape {values.shape}")
    except (LookupError, TypeError, ValueError) as error:
        raise OSError(f'it needs an "array" of floats or int16, and a "sampling_rate" ({error})') from error
    full_scale = 1 if values.dtype.kind == "f" else -np.iinfo(values.dtype).min
    return values.astype(np.float32) / np.float32(full_scale), rate


def _from_samples(raw: Mapping[str, Any], seconds: int) -> tuple[Samples, int, bool]:
    values, rate = samples_of(raw)
    _check(len(values), values.shape[1], rate)
    return values[: seconds * rate].mean(axis=1), rate, len(values) > seconds * rate
