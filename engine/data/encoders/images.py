"""The encoder of images, and how a model's own settings, a protocol and the options decide it.

It is made of a `Decoding`, which turns a file into pixels, and a `Preprocessing`, which resizes, crops and
normalises them. data/images/ does that work.
"""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from statistics import fmean
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor

from tunnelprobe.data.dataset import RawInput, SourceSplit
from tunnelprobe.data.encoders.batches import DecodedBatch
from tunnelprobe.data.encoders.encoder import Extent, Inputs, OldFault, ProgramInterface
from tunnelprobe.data.images.channels import Decoding
from tunnelprobe.data.images.inspection import inspect_images
from tunnelprobe.data.images.loaders import load_batches
from tunnelprobe.data.images.preprocessing import (
    Preprocessing,
    dataset_preprocessing,
    normalize,
    paper_preprocessing,
)
from tunnelprobe.data.modalities import IMAGE
from tunnelprobe.data.options import InputOptions, Size, sides, size_text
from tunnelprobe.errors import Flag, InputError, warn
from tunnelprobe.options.declaring import identity
from tunnelprobe.options.protocols import Conventions

DEFAULT_SIZE = 224

_STATISTICS = ("mean", "std")
_OPTIONS_WITH_ORIGINS = ("size", "crop_pct", "channels", *_STATISTICS)
_DECODING_OPTIONS = tuple(option.name for option in fields(Decoding))

# The default batch has about this many pixels. A CPU is fastest when the activations stay in its caches.
_BATCH_PIXELS = {"cpu": 16 * 224**2, "cuda": 256 * 224**2}
_MAX_BATCH_SIZE = {"cpu": 128, "cuda": 1024}
_FIRST_LAYER_CHANNELS = 16  # an input with more than this takes more memory than a model's first feature maps

_GREY_LEVELS_PER_STD = 51  # so that a picture's 256 levels span 2.5 standard deviations on either side
_TRIAL_GRID = 7  # a trial image is a grid of this many random values a side, smoothly enlarged


@dataclass(frozen=True)
class ImageEncoder:
    """Turns images into one tensor of batch × channels × height × width. `Encoder` explains its methods."""

    modality = IMAGE
    varies_in_length: ClassVar[bool] = False
    reads_tokens: ClassVar[bool] = False
    size_option: ClassVar[str] = "size"
    max_length: ClassVar[None] = None
    n_prompt_tokens: ClassVar[int] = 0

    preprocessing: Preprocessing
    decoding: Decoding = field(default_factory=Decoding)
    origins: Mapping[str, str] = field(default_factory=dict, compare=False)

    # Making an encoder.

    @classmethod
    def of_model(cls, preprocessing: Preprocessing | None) -> "ImageEncoder":
        """Return the encoder for a model's own preprocessing. A model that states none gets the paper's."""
        if preprocessing is None:
            origins = dict.fromkeys(_OPTIONS_WITH_ORIGINS, "assumed")
            return cls(paper_preprocessing(DEFAULT_SIZE), origins=origins)
        return cls(preprocessing, origins=dict.fromkeys(_OPTIONS_WITH_ORIGINS, "model"))

    @classmethod
    def from_identity(cls, stored: Mapping[str, Any]) -> "ImageEncoder":
        """Return the encoder that has this `identity`."""
        preprocessing = dict(stored)
        decoding = {name: preprocessing.pop(name) for name in _DECODING_OPTIONS if name in stored}
        options = InputOptions(**decoding)  # which checks the values, and turns JSON's lists into tuples
        return cls(Preprocessing.from_json(preprocessing), _decoding_with(options, Decoding()))

    def with_options(self, options: InputOptions, own_crop_pct: float | None = None) -> "ImageEncoder":
        """Return the encoder as the protocol, and then the options that were given, change it.

        `own_crop_pct` is given where the model's library derives the resized side from it, at any size.
        """
        base = self
        if not options.conventions.own_transforms:
            base = self._with_paper_transform(options.size)
            own_crop_pct = None
        origins = dict(base.origins)
        for name in _OPTIONS_WITH_ORIGINS:
            if getattr(options, name) is not None:
                origins[name] = "flag"

        n_channels = options.channels or base.preprocessing.channels
        mean = _statistic("mean", options.mean, base.preprocessing.mean, n_channels)
        std = _statistic("std", options.std, base.preprocessing.std, n_channels)
        assumed = [name for name in _STATISTICS if getattr(options, name) is None]
        if assumed and n_channels != base.preprocessing.channels:
            origins |= dict.fromkeys(assumed, "assumed")
            _warn_of_assumed_statistics(assumed, {"mean": mean[0], "std": std[0]}, n_channels)

        preprocessing = base.preprocessing.resized(options.size, options.crop_pct or own_crop_pct)
        decoding = _decoding_with(options, self.decoding)
        if n_channels != 3:
            decoding = replace(decoding, channels=n_channels)
        return ImageEncoder(replace(preprocessing, mean=mean, std=std), decoding, origins)

    def _with_paper_transform(self, size: Size | None) -> "ImageEncoder":
        """Return the encoder with the paper's resize and crop and, if it reads RGB, its statistics too."""
        paper = paper_preprocessing(size or self.preprocessing.size)
        origins = {**self.origins, "crop_pct": "paper"}
        if self.preprocessing.channels == 3:
            origins |= dict.fromkeys(_STATISTICS, "paper")
        else:
            paper = replace(paper, mean=self.preprocessing.mean, std=self.preprocessing.std)
        return replace(self, preprocessing=paper, origins=origins)

    def for_dataset(self, kind: str, conventions: Conventions, family: str | None) -> "ImageEncoder":
        """Return the encoder that a protocol prescribes for a dataset. Statistics given as flags stay."""
        current = self.preprocessing
        if current.channels != 3:
            return self
        prescribed = dataset_preprocessing(current, kind, conventions, family)
        if prescribed == current:
            return self
        origins = dict(self.origins)
        for name in _STATISTICS:
            if origins.get(name) == "flag":
                prescribed = replace(prescribed, **{name: getattr(current, name)})
            else:
                origins[name] = "paper"
        if prescribed.resize != current.resize:
            origins["crop_pct"] = "paper"
        return replace(self, preprocessing=prescribed, origins=origins)

    def with_max_length(self, limit: int) -> "ImageEncoder":
        """Return this same encoder, since images are not cut to a length."""
        return self

    # Facts about the inputs.

    @property
    def image_size(self) -> Size:
        """The size in pixels that every image is brought to."""
        return self.preprocessing.size

    @property
    def _input_shape(self) -> tuple[int, int, int]:
        """Channels, height and width."""
        return (self.preprocessing.channels, *sides(self.preprocessing.size))

    def identity(self) -> dict[str, Any]:
        """Return all that decides the inputs, as JSON."""
        return self.preprocessing.to_json() | identity(self.decoding)

    def options(self) -> dict[str, Any]:
        """Return the options that a model must be built with, to take this encoder's inputs."""
        return {
            "size": self.preprocessing.size,
            "channels": self.decoding.channels,
            "mean": self.preprocessing.mean,
            "std": self.preprocessing.std,
        }

    # Reading rows.

    def batch_size(self, device: torch.device) -> int:
        """Return the largest power of two of images that stays within the device's budget of pixels."""
        n_channels, height, width = self._input_shape
        n_pixels = height * width * max(1, n_channels // _FIRST_LAYER_CHANNELS)
        n_images = max(1, min(_MAX_BATCH_SIZE[device.type], _BATCH_PIXELS[device.type] // n_pixels))
        return 1 << (n_images.bit_length() - 1)

    def window(self, split: SourceSplit) -> None:
        """Return None, since images all have one size and need no sorting by length."""
        return

    def digest(self, split: SourceSplit, row: int) -> bytes:
        """Return the hash of a row's content, without decoding it."""
        return split.row_digest(row, self.decoding.content)

    def decode(
        self, split: SourceSplit, rows: Sequence[int], *, loader: str, device: torch.device, batch_size: int
    ) -> Generator[DecodedBatch, None, None]:
        """Return a generator of the rows in batches, resized and cropped but not yet normalised."""
        return load_batches(
            split,
            rows,
            self.preprocessing,
            self.decoding,
            loader=loader,
            device=device,
            batch_size=batch_size,
        )

    def portions(self, parts: Sequence[Any]) -> Iterator[Sequence[Any]]:
        """Yield all the parts at once, since images are not padded."""
        yield parts

    def collate(self, parts: Sequence[Tensor]) -> Inputs:
        """Return the decoded images as one normalised batch of float32."""
        pixels = parts[0] if len(parts) == 1 else torch.cat(list(parts))
        return Inputs((normalize(pixels, self.preprocessing, self.decoding.white),))

    # Trying a model out.

    def example(self, count: int) -> Inputs:
        """Return `count` images of seeded noise."""
        generator = torch.Generator().manual_seed(0)
        return Inputs((torch.randn((count, *self._input_shape), generator=generator),))

    def padded_example(self, longest: Extent) -> Inputs:
        """Return `example(1)`, since images are never padded."""
        return self.example(1)

    def failure_advice(self, cause: str) -> tuple[object, ...]:
        """Return the end of the message for a model that fails on `example`."""
        given = f"{_describe_images(self.preprocessing.channels)} of {size_text(self.preprocessing.size)} px"
        return (
            f"fails on {given} ({cause}). Give a ", Flag("size"), " and ", Flag("channels"),
            " that it accepts. It must take one batch × channels × height × width tensor.",
        )  # fmt: skip

    # Checking a dataset.

    def inspect(self, name: str, split: SourceSplit, sample: Iterable[DecodedBatch]) -> None:
        """Warn if the sampled images lose bands, are nearly constant, or are normalised wrongly."""
        inspect_images(name, split, sample, self.preprocessing, self.decoding)

    def picture(self, values: Tensor) -> Image.Image:
        """Return a decoded image of channels × height × width as a picture.

        An image at full depth is shown normalised: its first three channels, or its first if it has fewer.
        """
        if self.decoding.full_depth:
            n_shown = 3 if len(values) >= 3 else 1
            normalised = self.collate([values[None]]).arguments[0][0, :n_shown]
            levels = (128 + _GREY_LEVELS_PER_STD * normalised).clamp(0, 255)
            values = levels.to(torch.uint8).expand(3, -1, -1)
        return Image.fromarray(values.permute(1, 2, 0).numpy())

    def is_longer_than(self, limit: int, raw: RawInput) -> bool:
        """Return False, since images are not cut to a length."""
        return False

    def old_faults(self) -> list[OldFault]:
        """Return no faults, since revision 0 read images as they are read now."""
        return []

    # Exporting.

    def interface(self) -> ProgramInterface:
        """Return what an exported program takes: cropped images from 0 to 1, which it normalises itself."""
        statistics = torch.tensor([self.preprocessing.mean, self.preprocessing.std], dtype=torch.float32)
        mean, std = statistics[:, :, None, None]

        def to_inputs(images: Tensor) -> Inputs:
            """Normalise a contiguous copy, since a traced `view` holds only for the strides that it saw."""
            images = images.clone(memory_format=torch.contiguous_format)
            return Inputs(((images - mean) / std,))

        axes = " × ".join(map(str, ("batch", *self._input_shape)))
        arguments = {"images": f"float32 in [0, 1], {axes}"}
        return ProgramInterface(arguments, self._preparation(), to_inputs, self._trial_rows)

    def _trial_rows(self, count: int) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return smooth random images, both as `decode` would give them and as a program's arguments."""
        n_channels, height, width = self._input_shape
        generator = torch.Generator().manual_seed(count)
        grid = torch.rand(count, n_channels, _TRIAL_GRID, _TRIAL_GRID, generator=generator)
        levels = (255 * torch.nn.functional.interpolate(grid, (height, width), mode="bilinear")).round()
        decoded = levels / 255 if self.decoding.full_depth else levels.to(torch.uint8)
        return decoded, (levels / 255,)

    def _preparation(self) -> dict[str, Any]:
        """Return how a program's user prepares an image, as steps in words and as settings."""
        preprocessing = self.preprocessing
        resized = size_text(preprocessing.resize)
        if preprocessing.squash:
            resize = f"Resize both sides to {resized}"
        elif isinstance(preprocessing.resize, int):
            resize = f"Resize the shorter side to {resized}, with the other in proportion"
        else:
            resize = f"Resize to cover {resized}, with the other in proportion"
        rounding = "down" if preprocessing.floor_crop else "to even"
        white_level = self.decoding.white_level
        white = f"{white_level:g}" if white_level else "the file's white, such as 255"

        steps = [f"Read {_describe_images(preprocessing.channels)}, turned upright by their EXIF tag."]
        if self.decoding.background:
            steps.append(f"Lay transparent pixels over {self.decoding.background}.")
        steps += [
            f"{resize}, by {preprocessing.interpolation} interpolation with antialiasing.",
            f"Crop the centre to {size_text(preprocessing.size)}, rounding {rounding}.",
            f"Divide by {white}. The program subtracts the mean and divides by the deviation itself.",
        ]
        return {
            "steps": steps,
            "resize": preprocessing.resize,
            "squash": preprocessing.squash,
            "interpolation": preprocessing.interpolation,
            "size": preprocessing.size,
            "channels": preprocessing.channels,
        }


def _decoding_with(options: InputOptions, decoding: Decoding) -> Decoding:
    """Return a decoding with those of its fields replaced that the options give."""
    for name in _DECODING_OPTIONS:
        value = getattr(options, name)
        if value is not None:
            decoding = replace(decoding, **{name: value})
    return decoding


def _statistic(name: str, given: Any, known: Sequence[float], n_channels: int) -> tuple[float, ...]:
    """Return the mean or the std for each channel, from the values `given` as an option or else the `known`.

    Known values for another number of channels are averaged. One given value serves for all channels.
    """
    if given is None:
        if len(known) == n_channels:
            return tuple(known)
        return (round(fmean(known), 6),) * n_channels
    if len(given) not in (1, n_channels):
        raise InputError(
            Flag(name),
            f" has {len(given)} values for {_describe_images(n_channels)}. "
            "Give one for each channel, one for all, or ",
            Flag("channels"),
            f" {len(given)}.",
        )
    return tuple(given) * (n_channels // len(given))


def _warn_of_assumed_statistics(names: Sequence[str], values: Mapping[str, float], n_channels: int) -> None:
    """Warn that the statistics `names` were made up by averaging those of other channels."""
    assumed = " and ".join(f"the {name} {values[name]:g}" for name in names)
    flags = " and ".join(str(Flag(name)) for name in names)
    warn(
        f"No statistics are known for {_describe_images(n_channels)}, so each channel gets {assumed}. "
        f"Give those that the model was trained with, as {flags}."
    )


def _describe_images(n_channels: int) -> str:
    return {1: "grey images", 3: "RGB images"}.get(n_channels, f"{n_channels}-channel images")
