"""A script that times one call of `fit`: `python -P timed_fit.py JOB.json`.

It may be given any version of tunnelprobe, so it uses only what every release has. Its answer goes beside
the job, in answer.json.
"""

import inspect
import json
import sys
import time
import warnings
from pathlib import Path
from typing import Any


def _strangers(home: Path) -> list[str]:
    """The files of tunnelprobe that were imported from outside `home`."""
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "tunnelprobe"]
    files = filter(None, (getattr(module, "__file__", None) for module in modules))
    return [file for file in files if not Path(file).is_relative_to(home)]


def _answer(job: dict[str, Any], folder: Path) -> dict[str, Any]:
    import numpy.ma
    import numpy.random  # noqa: F401  NumPy would import these two on the clock
    import psutil
    import torch
    from threadpoolctl import threadpool_limits

    from tunnelprobe import TunnelprobeError, TunnelprobeWarning, fit

    options, device = job["options"], job["options"]["device"]
    if unknown := sorted(set(options) - set(inspect.signature(fit).parameters)):
        return {"error": f"its fit has no {' or '.join(unknown)}, so it cannot do this workload."}
    threadpool_limits(job["threads"])
    torch.set_num_threads(job["threads"])
    warnings.simplefilter("ignore", TunnelprobeWarning)
    try:
        # As the peers do. It checks the kernels; on a GPU it also starts CUDA and compiles them.
        fit(job["warm_up"], out=folder / "warm-up.parquet", **options)
        if device != "cpu":
            torch.cuda.synchronize(device)
            torch.cuda.reset_peak_memory_stats(device)
        before, started = psutil.Process().memory_info().rss, time.perf_counter()
        fit(job["caches"], out=folder / "probes.parquet", **options)
        seconds = time.perf_counter() - started
    except TunnelprobeError as error:
        return {"error": str(error)}
    if job["baseline"] and (strangers := _strangers(Path(job["baseline"]))):
        return {"error": f"it took {strangers[0]} from another version. Install all of it in the folder."}
    gpu_bytes = None if device == "cpu" else torch.cuda.max_memory_allocated(device)
    return {"seconds": seconds, "bytes_before": before, "gpu_bytes": gpu_bytes}


def main(path: Path) -> None:
    job = json.loads(path.read_text(encoding="utf-8"))
    sys.path[:] = [*filter(None, [job["baseline"]]), *job["path"]]
    path.with_name("answer.json").write_text(json.dumps(_answer(job, path.parent)), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
