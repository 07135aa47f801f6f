"""The DALI pipeline: decode, resize and crop a batch of plain JPEG and PNG files, on CUDA or on the CPU.

Each batch is fed and collected in one call, so no row can be dropped or repeated. Sizes and crops are worked
out here, since DALI's own rounding differs from torchvision's by a pixel.
"""

import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from tunnelprobe.data.channels import EIGHT_BIT_RGB, Decoding
from tunnelprobe.data.dataset import Pixels
from tunnelprobe.data.decoding import (
    Orientation,
    checked_framing,
    decode_pixels,
    is_plain,
    open_header,
    orientation,
    resize_and_crop,
)
from tunnelprobe.data.input_options import sides
from tunnelprobe.data.preprocessing import Framing, Preprocessing
from tunnelprobe.data.synthetic import photo_like_jpeg
from tunnelprobe.errors import TunnelprobeError, warn
from tunnelprobe.extras import require

logger = logging.getLogger(__name__)

CHECKED_IMAGES = 16
TOLERANCE = 3.0  # mean absolute difference from the torch loader, of 255
_PIXELS_A_RUN = 128_000_000  # bounds the full-size images that DALI holds at once
# DALI's allocators, CUDA and the image libraries each have their own words for it, in a plain RuntimeError.
_NO_MEMORY = re.compile(
    r"out of memory|(can't|cannot|failed to) allocate|allocation failed|bad_alloc"
    r"|MemoryAllocation|ALLOCAT(OR_FAILURE|ION_ERROR)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Encoded:
    """A file for DALI. `framing` is that of the stored pixels, which `turn` makes upright afterwards."""

    data: bytes
    n_pixels: int
    framing: Framing
    turn: Orientation


def prepare(
    image: bytes | Pixels, preprocessing: Preprocessing, decoding: Decoding = EIGHT_BIT_RGB
) -> Encoded | Pixels:
    """Work for DALI, or the finished pixels where DALI would fail or would differ from Pillow."""
    if isinstance(image, bytes) and preprocessing.interpolation in ("bilinear", "bicubic"):
        header = open_header(image)
        height, width = sides(preprocessing.size)
        # A pipeline's crops have one shape, which an image on its side would need turned.
        if is_plain(header, image) and (height == width or not orientation(header).transposed):
            turn = orientation(header)
            upright = header.size if turn.transposed else header.size[::-1]
            to = checked_framing(upright[0], upright[1], preprocessing)
            top = to.height - height - to.top if 0 in turn.flips else to.top
            left = to.width - width - to.left if 1 in turn.flips else to.left
            stored = (to.width, to.height, left, top) if turn.transposed else (to.height, to.width, top, left)
            n_pixels = max(header.width * header.height, to.width * to.height)
            return Encoded(image, n_pixels, Framing(*stored), turn)
    return resize_and_crop(decoding.pixels(image), preprocessing)


class DaliDecoder:
    """Use it from one thread. Its first images are checked against the torch loader's."""

    def __init__(
        self, preprocessing: Preprocessing, device: torch.device, batch_size: int, threads: int
    ) -> None:
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self._preprocessing, self._device = preprocessing, device
        self._batch_size, self._threads = batch_size, threads
        self._pipeline = self._build()
        self.differences: list[float] = []  # from the torch loader, for each image checked
        self._error = ""  # DALI's latest
        self._warned = False

    def finish(
        self, images: Mapping[int, Encoded | Pixels], count: int
    ) -> tuple[torch.Tensor, dict[int, str]]:
        """`count` NHWC images with each of `images` at its position, and the reason for any that failed."""
        shape = count, *sides(self._preprocessing.size), 3
        pixels = torch.empty(shape, dtype=torch.uint8, device=self._device)
        encoded = {at: image for at, image in sorted(images.items()) if isinstance(image, Encoded)}
        ready = {at: image for at, image in images.items() if not isinstance(image, Encoded)}
        failures: dict[int, str] = {}
        for group in _groups(encoded):
            if self._decode_into(pixels, group):
                continue
            self._rule_out_the_decoder()
            for at, image in group.items():  # DALI does not say which file failed
                if len(group) == 1 or not self._decode_into(pixels, {at: image}):
                    try:
                        ready[at] = self._reference(image)
                    except OSError as error:
                        failures[at] = str(error)
                    else:
                        self._warn_of_a_sound_file()
        if ready:
            self._place(pixels, list(ready), self._upload(torch.from_numpy(np.stack(list(ready.values())))))
        return pixels, failures

    def _build(self) -> Any:
        dali = require("dali", "--loader dali")
        fn, types, on_cuda = dali.fn, dali.types, self._device.type == "cuda"
        method = types.INTERP_CUBIC if self._preprocessing.interpolation == "bicubic" else types.INTERP_LINEAR
        pipeline = dali.Pipeline(
            batch_size=self._batch_size,
            num_threads=self._threads,
            device_id=self._device.index if on_cuda else None,
            prefetch_queue_depth=1,
            exec_dynamic=True,
        )
        with pipeline:
            images = fn.decoders.image(
                fn.external_source(name="files", dtype=types.UINT8, ndim=1),
                device="mixed" if on_cuda else "cpu",
                output_type=types.RGB,
                adjust_orientation=False,
                jpeg_fancy_upsampling=True,
            )
            sizes = fn.external_source(name="sizes", dtype=types.FLOAT, ndim=1)
            corners = fn.external_source(name="corners", dtype=types.INT32, ndim=1)
            # Width, then height, with uint8 in between, as in Pillow. One fused pass differs at sharp edges.
            for axis, side in ((1, "resize_x"), (0, "resize_y")):
                images = fn.resize(
                    images, mode="stretch", interp_type=method, antialias=True, **{side: sizes[axis]}
                )
                kept = sides(self._preprocessing.size)[axis]
                images = fn.slice(images, start=corners[axis], shape=[kept], axes=[axis])
            pipeline.set_outputs(images)
        try:
            pipeline.build()
        except (RuntimeError, MemoryError) as error:
            _raise_if_out_of_memory(error)
            raise TunnelprobeError(
                f"DALI cannot start on {self._device}. Use --loader torch.\n{error}"
            ) from error
        return pipeline

    def _run(self, images: list[Encoded]) -> Any:
        """DALI's batch, or None if it failed."""
        try:
            (output,) = self._pipeline.run(  # with no stream given, the output is complete on return
                files=[np.frombuffer(image.data, np.uint8) for image in images],
                sizes=np.array([(i.framing.height, i.framing.width) for i in images], np.float32),
                corners=np.array([(i.framing.top, i.framing.left) for i in images], np.int32),
            )
        except (RuntimeError, MemoryError) as error:
            _raise_if_out_of_memory(error)
            logger.debug("DALI failed on a run of %d images: %s", len(images), error)
            self._error = str(error).rpartition("encountered:")[2].strip().partition("\n")[0]
            self._pipeline = self._build()  # an error leaves a pipeline unusable
            return None
        return output

    @cached_property
    def _sound_image(self) -> Encoded:
        image = prepare(photo_like_jpeg(0), self._preprocessing)
        assert isinstance(image, Encoded)
        return image

    def _rule_out_the_decoder(self) -> None:
        """A failure is the files' fault only if a file that is known to be sound still decodes."""
        if self._run([self._sound_image]) is None:
            raise TunnelprobeError(
                f"DALI cannot decode an ordinary JPEG on {self._device} ({self._error}). "
                "Use --loader torch, with --overwrite if DALI began this dataset."
            )

    def _warn_of_a_sound_file(self) -> None:
        if not self._warned:
            self._warned = True
            warn(
                f"DALI failed on an image that the torch loader then read ({self._error}). "
                "Each such image restarts DALI, so if there are many, --loader torch is faster."
            )

    def _decode_into(self, pixels: torch.Tensor, group: dict[int, Encoded]) -> bool:
        if (output := self._run(list(group.values()))) is None:
            return False
        self._place(pixels, list(group), from_dlpack(output.as_tensor()))
        for at, image in group.items():
            if image.turn != Orientation():
                turned = pixels[at].transpose(0, 1) if image.turn.transposed else pixels[at]
                pixels[at] = turned.flip(image.turn.flips)  # `flip` copies, even with no axes
            if len(self.differences) < CHECKED_IMAGES:
                self._check(pixels[at], image)
        return True

    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return (
            tensor.pin_memory().to(self._device, non_blocking=True) if self._device.type == "cuda" else tensor
        )

    def _place(self, pixels: torch.Tensor, positions: list[int], images: torch.Tensor) -> None:
        if self._device.type == "cuda":
            pixels.index_copy_(0, self._upload(torch.tensor(positions)), images)
        else:  # torch would start a second team of threads beside the forward pass
            pixels.numpy()[positions] = images.numpy()

    def _reference(self, image: Encoded) -> Pixels:
        return resize_and_crop(decode_pixels(image.data), self._preprocessing)

    def _check(self, pixels: torch.Tensor, image: Encoded) -> None:
        try:
            expected = self._reference(image)
        except OSError:  # damaged, and DALI is the more lenient
            return
        difference = float(np.abs(pixels.cpu().numpy().astype(np.int16) - expected).mean())
        self.differences.append(difference)
        if difference > TOLERANCE:
            raise TunnelprobeError(
                f"On {self._device}, one of DALI's first images differs from the torch loader's by "
                f"{difference:.1f} of 255 on average; the limit is {TOLERANCE:g}. Use --loader torch."
            )


def _raise_if_out_of_memory(error: Exception) -> None:
    """As torch's error, which makes `extract` halve its batch."""
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        raise torch.OutOfMemoryError(f"DALI ran out of memory: {error}") from error


def _groups(images: dict[int, Encoded]) -> Iterator[dict[int, Encoded]]:
    group: dict[int, Encoded] = {}
    n_pixels = 0
    for at, image in images.items():
        if group and n_pixels + image.n_pixels > _PIXELS_A_RUN:
            yield group
            group, n_pixels = {}, 0
        group[at] = image
        n_pixels += image.n_pixels
    if group:
        yield group
