"""Find the layer of a vision model that transfers best. The names in `__all__` are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tunnelprobe.errors import CacheError, InputError, MissingExtraError, TunnelprobeError, TunnelprobeWarning
from tunnelprobe.progress import ProgressEvent

__version__ = "0.1.0"

# Imported on first use, since torch alone takes seconds.
_HOMES = {
    "cache_info": "cache.info",
    "compare": "analysis.paired",
    "extract": "extraction.run",
    "fit": "probes.run",
    "import_features": "cache.importing",
    "list_layers": "extraction.listing",
    "load_probe": "probes.export",
    "metrics": "analysis.tunnel",
    "run_demo": "study.demo",
    "run_study": "study.run",
    "shap_slope": "analysis.slopes",
    "train": "study.training",
    "write_report": "report.page",
}

__all__ = [
    "CacheError",
    "InputError",
    "MissingExtraError",
    "ProgressEvent",
    "TunnelprobeError",
    "TunnelprobeWarning",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'tunnelprobe' has no attribute {name!r}")
        return getattr(import_module(f"tunnelprobe.{_HOMES[name]}"), name)
