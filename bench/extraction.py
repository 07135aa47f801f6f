"""Extraction speed: `extract` beside a DataLoader with Pillow and hooks, and beside a bare forward pass."""

import copy
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from tunnelprobe.allocator import reusing_memory
from tunnelprobe.backbones.forward import tapped
from tunnelprobe.backbones.layers import LayerPlan, plan_layers
from tunnelprobe.backbones.loading import Backbone, load_backbone
from tunnelprobe.bench.texts import bench_texts
from tunnelprobe.cache.reading import open_cache
from tunnelprobe.data.encoder import Inputs
from tunnelprobe.data.folders import walk
from tunnelprobe.data.modalities import IMAGE
from tunnelprobe.data.synthetic import photo_like_jpeg
from tunnelprobe.devices import exact_float32, has_bfloat16, resolve_device, usable_cores
from tunnelprobe.errors import InputError
from tunnelprobe.extraction.run import extract
from tunnelprobe.extras import is_installed
from tunnelprobe.files import PathLike
from tunnelprobe.progress import Progress, Tally

PEER = "DataLoader, PIL and hooks"
TUNED_PEER = "the same, channels-last"
BARE = "bare forward pass"
TAPPED = "tapped forward pass"

_PEERS = (PEER, TUNED_PEER)
_GENERATED = 32

T = TypeVar("T")
Features = list[NDArray[Any]]  # for each layer, the rows of test and then of train


@dataclass(frozen=True)
class _Setup:
    backbone: Backbone
    plan: LayerPlan
    layers: str
    folder: Path
    n_images: int
    device: torch.device

    def timed(self, work: Callable[[], T]) -> tuple[float, T]:
        self._wait()
        start = time.perf_counter()
        result = work()
        self._wait()
        return time.perf_counter() - start, result

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def autocast(self, precision: str) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=precision == "bfloat16")


def bench_extract(
    images: PathLike | None = None,
    *,
    n_images: int | None = None,
    size: int = 224,
    layers: str = "convs",
    texts: PathLike | None = None,
    model: str | None = None,
    device: str = "auto",
    progress: Progress | None = None,
) -> pl.DataFrame:
    """Time an untrained ResNet-18 on a folder of images, or on generated JPEGs, repeated up to `n_images`.

    Each precision's rows begin with its fastest peer, and `speedup` is over that. `forward_share` is of the
    faster forward pass at that precision, with its input already on the device. `error` is the largest
    relative difference of a layer from the plain float32 peer's. No method's float32 uses TF32.

    With a table of `texts`, it times `model`, by default MiniLM, on those.
    """
    if texts is not None:
        if (images, n_images, size, layers) != (None, None, 224, "convs"):
            raise InputError("--texts goes with --model and --device only. Leave out the flags for images.")
        return bench_texts(texts, model, device, progress)
    if model is not None:
        raise InputError("--model is for --texts. Images are timed with ResNet-18.")
    target = resolve_device(device)
    if n_images is None:
        n_images = 8192 if target.type == "cuda" else 512
    if n_images < 8:
        raise InputError(f"--n-images {n_images} is too few to time. Give 8 or more.")
    if layers not in ("convs", "auto"):
        raise InputError(f"--layers {layers} is not a choice in this benchmark. Use convs or auto.")
    precisions = ["float32", "bfloat16"] if has_bfloat16(target) else ["float32"]
    loaders = ["torch", "dali"] if is_installed("dali") else ["torch"]
    tally = Tally(progress, "bench extract", len(precisions) * (4 + len(loaders)), "runs")
    rows: list[dict[str, Any]] = []
    reference: Features = []

    def record(
        method: str, precision: str, settings: str, rate: float, found: Features | None = None
    ) -> None:
        error = None if found is None else max(map(_relative_error, found, reference))
        rows.append(
            {
                "method": method,
                "precision": precision,
                "settings": settings,
                "images_per_s": rate,
                "error": error,
            }
        )
        tally.add()

    with tempfile.TemporaryDirectory() as scratch:
        _lay_out(images, Path(scratch), n_images)
        backbone = load_backbone("torchvision:resnet18", random_init=True, size=size)
        job = _Setup(backbone, plan_layers(backbone, layers=layers), layers, Path(scratch), n_images, target)
        # All before DALI starts threads, since a DataLoader forks.
        for precision, peer in product(precisions, _PEERS):
            settings, rate, found = _best_peer(job, precision, channels_last=peer == TUNED_PEER)
            reference = reference or found
            record(peer, precision, settings, rate, found)
        batch = f"batch {backbone.encoder.batch_size(target)}"
        for precision in precisions:
            for method, rate in _forward_rates(job, precision).items():
                record(method, precision, batch, rate)
            for loader in loaders:
                record(f"extract --loader {loader}", precision, batch, *_extract(job, precision, loader))
    return _compared(pl.DataFrame(rows))


def _compared(table: pl.DataFrame) -> pl.DataFrame:
    speed, method = pl.col("images_per_s"), pl.col("method")
    is_peer, is_forward = method.is_in(_PEERS), method.is_in([BARE, TAPPED])
    order = pl.col("precision") != "float32", pl.when(is_peer).then(-speed).otherwise(0)
    return table.sort(order, maintain_order=True).select(
        pl.exclude("error"),
        speedup=speed / speed.filter(is_peer).max().over("precision"),
        forward_share=speed / speed.filter(is_forward).max().over("precision"),
        error="error",
    )


def _lay_out(images: PathLike | None, scratch: Path, n_images: int) -> None:
    """Links to the images as a dataset of two classes, and a small one to warm up on."""
    if images is None:
        files = [scratch / f"{seed}.jpg" for seed in range(min(_GENERATED, n_images))]
        for seed, file in enumerate(files):
            file.write_bytes(photo_like_jpeg(seed))
    else:
        folder = Path(images).expanduser().absolute()
        files = (
            [folder / name for name in sorted(walk(folder)) if IMAGE.names_file(name)]
            if folder.is_dir()
            else []
        )
        if not files:
            raise InputError(f"{images} is not a folder of images. Give one, or none for generated JPEGs.")
    for name, count in (("timed", n_images), ("warm-up", 8)):
        for row in range(count):
            link = scratch / name / ("train" if row % 4 else "test") / "ab"[row // 4 % 2] / f"{row:07d}.jpg"
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(files[row % len(files)])


def _best_peer(job: _Setup, precision: str, *, channels_last: bool) -> tuple[str, float, Features]:
    """The usual script, at the fastest of several batch sizes and worker counts."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = copy.deepcopy(job.backbone.module).eval().to(job.device, memory_format=layout)  # type: ignore[call-overload]
    recipe, on_cuda = job.backbone.preprocessing, job.device.type == "cuda"
    steps = [
        transforms.Resize(recipe.resize, transforms.InterpolationMode(recipe.interpolation)),
        transforms.CenterCrop(recipe.size),
        transforms.ToTensor(),
        transforms.Normalize(recipe.mean, recipe.std),
    ]
    dataset = datasets.ImageFolder(job.folder / "timed", transforms.Compose(steps))
    pooled: list[list[torch.Tensor]] = [[] for _ in job.plan.layers]

    def keep(rows: list[torch.Tensor], module: Any, inputs: Any, output: torch.Tensor) -> None:
        rows.append(torch.nn.functional.adaptive_avg_pool2d(output, 2).flatten(1).clone())

    for layer, rows in zip(job.plan.layers, pooled, strict=True):
        model.get_submodule(layer.module).register_forward_hook(partial(keep, rows))

    def load(batch_size: int, workers: int) -> Iterator[Any]:
        return iter(DataLoader(dataset, batch_size, num_workers=workers, pin_memory=on_cuda))

    def forward(batches: Iterable[Any]) -> int:
        for rows in pooled:
            rows.clear()
        with torch.inference_mode(), exact_float32(), job.autocast(precision):
            return sum(
                len(model(x.to(job.device, non_blocking=True, memory_format=layout))) for x, _ in batches
            )

    def steady_rate(choice: tuple[int, int]) -> float:
        """Leaves out the start of the workers, which would count against them in so short a trial."""
        batches = load(*choice)
        job.timed(partial(forward, islice(batches, 1)))
        seconds, count = job.timed(partial(forward, islice(batches, max(2, job.n_images // 8 // choice[0]))))
        return count / seconds

    def run(batch_size: int, workers: int) -> Features:
        forward(load(batch_size, workers))
        features = [torch.cat(rows).float().cpu().numpy() for rows in pooled]
        np.savez(job.folder / "peer.npz", *features)
        return features

    cores = min(usable_cores(), 32)
    choices = product((64, 256) if on_cuda else (8, 16), {max(1, cores // 2), cores})
    best = max(choices, key=steady_rate)
    if on_cuda:  # as in `_extract`
        run(*best)
    seconds, features = job.timed(partial(run, *best))
    return f"batch {best[0]}, {best[1]} workers", job.n_images / seconds, features


def _forward_rates(job: _Setup, precision: str) -> dict[str, float]:
    """The channels-last network with no hooks, and our own pass, which pools and may fold batch norms."""
    encoder = job.backbone.encoder
    batch_size = min(encoder.batch_size(job.device), job.n_images)
    inputs = encoder.example(batch_size).mapped(
        lambda one: one.to(job.device, memory_format=torch.channels_last)
    )
    repeats = max(1, job.n_images // batch_size // 4)

    def rate(forward: Callable[[Inputs], Any]) -> float:
        with reusing_memory():  # as in `extract`
            job.timed(lambda: [forward(inputs) for _ in range(2)])
            return repeats * batch_size / job.timed(lambda: [forward(inputs) for _ in range(repeats)])[0]

    model = copy.deepcopy(job.backbone.module).eval().to(job.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    with torch.no_grad(), exact_float32(), job.autocast(precision):
        bare = rate(lambda batch: model(*batch.arguments))
    with tapped(job.backbone, job.plan, device=job.device, precision=precision) as forward:
        return {BARE: bare, TAPPED: rate(forward)}


def _extract(job: _Setup, precision: str, loader: str) -> tuple[float, Features]:
    """The whole call: listing, fingerprints, the trial pass, decoding, the forward pass and the cache."""
    cache = job.folder / "cache.zarr"

    def run(name: str) -> None:
        options: dict[str, Any] = {"layers": job.layers, "loader": loader, "precision": precision}
        extract(job.backbone, {"images": job.folder / name}, cache, device=str(job.device), **options)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* are also in train")  # the images repeat on purpose
        # CUDA loads kernels, plans convolutions and reserves memory for each new shape of batch.
        run("timed" if job.device.type == "cuda" else "warm-up")
        shutil.rmtree(cache)
        seconds, _ = job.timed(partial(run, "timed"))
    splits = [open_cache(cache).dataset("images").split(name) for name in ("test", "train")]
    features = [
        np.concatenate([split.features(layer.name).read() for split in splits]) for layer in job.plan.layers
    ]
    shutil.rmtree(cache)
    return job.n_images / seconds, features


def _relative_error(found: NDArray[Any], expected: NDArray[Any]) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
