"""Byte counts as people write them."""

import re


def parse_size(size: int | str) -> int:
    """Bytes in `512MB` or `1.5GiB`. A bare `K`, `M`, `G` or `T` is binary, as in Slurm and Docker."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(IB|B|I)?|B)?", str(size).strip().upper())
    if match is None or float(match[1]) == 0:
        raise ValueError(size)
    base = 1000 if match[3] == "B" else 1024
    return int(float(match[1]) * base ** " KMGT".index(match[2] or " "))


def format_size(n_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if n_bytes < 999.5:
            return f"{n_bytes:.3g} {unit}"
        n_bytes /= 1000
    return f"{n_bytes:.1f} TB"
