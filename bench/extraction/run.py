"""The entry point of `bench extract`, which times either images or texts."""

import polars as pl

from tunnelprobe.bench.extraction.images import bench_images
from tunnelprobe.bench.extraction.texts import bench_texts
from tunnelprobe.bench.options import IMAGE_SIZE, BenchExtractOptions
from tunnelprobe.errors import InputError
from tunnelprobe.options.declaring import takes


@takes(BenchExtractOptions)
def bench_extract(options: BenchExtractOptions) -> pl.DataFrame:
    """Time `extract` beside its peers, and return a row for each method.

    It times an untrained resnet18 or vit-b16 on images. With a table of `texts`, it times `model` on those.
    extraction/images.py and extraction/texts.py explain the columns.
    """
    if options.texts is None:
        if options.precision is not None:
            raise InputError(
                "--precision goes with --texts. Images are timed in each precision: leave it out."
            )
        return bench_images(options)
    image_options = (options.images, options.n_images, options.layers)
    if options.size != IMAGE_SIZE or any(value is not None for value in image_options):
        raise InputError(
            "--texts goes with --model, --precision and --device. Leave out the flags for images."
        )
    return bench_texts(
        options.texts, options.model, options.precision or "float32", options.device, options.progress
    )
