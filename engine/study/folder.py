"""A study's output folder, and its records of which jobs are finished."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunnelprobe.errors import InputError
from tunnelprobe.files import fingerprint, write_json

FORMAT_VERSION = 1
OUTPUTS = (
    "probes.parquet",
    "metrics.csv",
    "backbones.csv",
    "ranking.csv",
    "compare.csv",
    "shap.csv",
    "report.html",
    "steps.parquet",
    "steps.csv",
    "steps.html",
)
_FOLDERS = ("backbones", "caches", "probes", "compression", "replaced", "jobs")
_MARKER = "study.json"


@dataclass(frozen=True)
class StudyFolder:
    root: Path

    def backbone(self, name: str) -> Path:
        return self.root / "backbones" / name

    def cache(self, backbone: str) -> Path:
        return self.root / "caches" / f"{backbone}.zarr"

    def doomed_cache(self, backbone: str) -> Path:
        return self.root / "caches" / f".{backbone}.dropped"

    def probes(self, backbone: str, dataset: str) -> Path:
        return self.root / "probes" / backbone / f"{dataset}.parquet"

    def pooled_probes(self, job: str) -> Path:
        return self.root / "probes" / ".pooled" / f"{fingerprint(job)}.parquet"

    def compression(self, backbone: str) -> Path:
        return self.root / "compression" / f"{backbone}.parquet"

    def check(self) -> None:
        """Refuse a folder in which a study would replace files that no study wrote."""
        marker = self.root / _MARKER
        if not marker.exists():
            if taken := [name for name in (*OUTPUTS, *_FOLDERS) if (self.root / name).exists()]:
                raise InputError(f"--out {self.root} has {taken[0]}, which no study wrote. Choose another.")
            return
        try:
            newer = json.loads(marker.read_bytes())["study_format_version"] > FORMAT_VERSION
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{marker} is damaged, or not a study's. Choose another --out.") from None
        if newer:
            raise InputError(f"{self.root} was written in a newer format. Upgrade tunnelprobe.")

    def claim(self) -> None:
        self.check()
        write_json(self.root / _MARKER, {"study_format_version": FORMAT_VERSION})

    def _record_path(self, job: str) -> Path:
        return self.root / "jobs" / f"{fingerprint(job)}.json"

    def record(self, job: str) -> dict[str, Any]:
        """What a finished job left: the `key` of its inputs, and its result. Empty if it has not finished."""
        with suppress(FileNotFoundError, NotADirectoryError, ValueError, TypeError):
            return dict(json.loads(self._record_path(job).read_bytes()))
        return {}

    def remember(self, job: str, key: str, result: dict[str, Any]) -> None:
        write_json(self._record_path(job), {"job": job, "key": key, **result})

    def forget(self, job: str) -> None:
        self._record_path(job).unlink(missing_ok=True)
