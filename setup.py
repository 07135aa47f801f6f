"""Builds the CPU kernels, which pyproject.toml cannot make depend on the platform. All else is there."""

import platform
import sys
from pathlib import Path

from setuptools import Extension, setup

FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-fopenmp",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-wrapv",
    "-mfma",
    "-mf16c",
]
BUILDS = {
    "avx2": ["-mavx2", "-mtune=haswell"],
    "avx512": ["-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mprefer-vector-width=512"],
}

setup(
    ext_modules=[
        Extension(
            f"tunnelprobe.kernels._{build}",
            ["kernels/passes.cpp"],
            depends=[str(path) for path in Path("kernels").glob("*.h")],
            extra_compile_args=FLAGS + flags,
            extra_link_args=["-fopenmp"],
            optional=True,  # with no compiler, torch code runs instead
        )
        for build, flags in BUILDS.items()
        if (sys.platform, platform.machine()) == ("linux", "x86_64")
    ]
)
