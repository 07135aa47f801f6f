"""The encoder of sound: each clip alone through its model's feature extractor."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from tunnelprobe.data.clips import Samples, read_clip, samples_of
from tunnelprobe.data.dataset import ImageSplit, RawImage
from tunnelprobe.data.encoder import Extent
from tunnelprobe.data.loading import Decoded
from tunnelprobe.data.modalities import SOUND
from tunnelprobe.data.sequences import Example, SequenceEncoder
from tunnelprobe.errors import Flag

_SAMPLE_SECONDS = (0.47, 0.19, 0.31)
_SHORTEST_SECONDS = 0.05  # a frame takes 25 ms, and some models join two


@dataclass(frozen=True)
class SoundEncoder(SequenceEncoder):
    """`max_length` is in seconds. `strides` has each kernel and stride that frames raw samples."""

    modality = SOUND

    strides: tuple[tuple[int, int], ...] = ()

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"rate": self.processor.sampling_rate}

    def content(self, raw: RawImage, where: str = "") -> bytes:
        if isinstance(raw, Mapping):
            values, rate = samples_of(raw)
            return repr((values.shape, rate)).encode() + values.tobytes()
        return super().content(raw)

    def encode(self, raws: Iterable[RawImage | OSError]) -> list[Example | OSError]:
        return [raw if isinstance(raw, OSError) else self._encoded(raw) for raw in raws]

    def _encoded(self, raw: RawImage) -> Example | OSError:
        rate = self.processor.sampling_rate
        try:
            samples, cut = read_clip(raw, rate, self.max_length)
        except OSError as error:
            return error
        if len(samples) < _SHORTEST_SECONDS * rate:
            return OSError(f"it lasts {len(samples) / rate:.3f} s, under the least of {_SHORTEST_SECONDS} s")
        return replace(self._example(samples), cut=cut)

    def _example(self, samples: Samples) -> Example:
        """The extractor's mask tells the frames of sound from those that it adds, as Whisper's does."""
        found = self.processor(
            samples,
            sampling_rate=self.processor.sampling_rate,
            return_attention_mask=True,
            return_tensors="np",
        )
        main, mask = found[self.names[0]][0], found["attention_mask"][0]
        positions, real = len(mask), int(mask.sum())
        for kernel, stride in self.strides:
            positions = real = (real - kernel) // stride + 1
        arguments = {self.names[0]: main.astype(np.float32, copy=False), "attention_mask": mask}
        return Example({name: arguments[name] for name in self.names}, Extent(len(main), positions, real))

    def samples(self, count: int) -> list[Example]:
        lengths = [int(_SAMPLE_SECONDS[row % 3] * self.processor.sampling_rate) for row in range(count)]
        noise = np.random.default_rng(0)
        return [self._example(noise.uniform(-0.5, 0.5, length).astype(np.float32)) for length in lengths]

    def window(self, split: ImageSplit) -> int:
        return 32

    def refusal(self, cause: str) -> tuple[object, ...]:
        return (
            f"fails on a batch of {' and '.join(self.names)} ({cause}). It must take what its own ",
            Flag("feature_extractor"), " gives.",
        )  # fmt: skip

    def inspect(self, name: str, split: ImageSplit, sample: Iterable[Decoded]) -> None:
        """A clip that cannot be what was meant, such as a silent one, is refused when it is read."""

    def picture(self, values: Example) -> Image.Image:
        """The wave, or the spectrogram of the frames that hold sound."""
        main = values.arguments[self.names[0]]
        if main.ndim == 2:
            bands = main if main.shape[1] == values.extent.positions else main.T
            plane = bands[::-1, : values.extent.real]
            grey = Image.fromarray((255 * (plane - plane.min()) / (np.ptp(plane) or 1)).astype(np.uint8))
            return ImageOps.colorize(grey.resize((128, 128)), "navy", "yellow")
        card = Image.new("RGB", (128, 128), "white")
        for x, part in enumerate(np.array_split(64 - 62 * main / np.abs(main).max(), 128)):
            ImageDraw.Draw(card).line([(x, part.min()), (x, part.max())], "navy")
        return card
