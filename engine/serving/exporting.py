"""`export`: one probe with its part of the backbone, as a program that needs only torch."""

import io
import json
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl
import torch
from torch import nn

from tunnelprobe import __version__
from tunnelprobe.backbones.backbone import borrowed
from tunnelprobe.data.interface import Exportable, Interface
from tunnelprobe.devices import exact_float32
from tunnelprobe.errors import Flag, InputError
from tunnelprobe.files import replacing, write_json
from tunnelprobe.options import takes
from tunnelprobe.progress import Tally
from tunnelprobe.serving.choosing import caveats_of, choose_row
from tunnelprobe.serving.options import ExportOptions
from tunnelprobe.serving.prediction import Predictor
from tunnelprobe.serving.probe import ListedProbe
from tunnelprobe.serving.program import exporting, refusal, trace_program

PROGRAM, DESCRIPTION = "model.pt2", "model.json"

_MARKER = "tunnelprobe_export"
_CHECKED_BATCHES = (1, 2, 5)
_TOLERANCE = 1e-3  # of the range of the outputs
_ROUNDING = 1e-6  # of a feature, between two ways of running a backbone in float32
_TIMED_ROWS, _TIMED_PASSES = 4, 5
_CPU = torch.device("cpu")
_DESCRIBED = ("backbone", "dataset", "layer", "target", "solver", "shots", "seed", "score_name", "score")
_MEANINGS = {
    "classes": "float32, batch × classes. The largest is the prediction.",
    "multilabel": "float32, batch × labels, named by classes. Those above 0 hold.",
    "regression": "float64, batch × 1: the value, in the target's own unit.",
}


@takes(ExportOptions)
def export(options: ExportOptions) -> pl.DataFrame:
    """Write the backbone up to a layer, its pooling and the probe to `out`, as model.pt2 and model.json.

    The program is saved, loaded and compared with `predict` first. The one row returned has its `parameters`
    and `seconds` for an input on this CPU beside the whole backbone's, its `bytes`, and the `difference`
    from `predict` as a share of the outputs' range.
    """
    out = Path(options.out)
    _check_folder(out, [PROGRAM, DESCRIPTION])
    predictor = Predictor.of(ListedProbe(choose_row(options), options), options)
    backbone, tally = predictor.embedder.backbone, Tally(options.progress, "export", 3, "steps")
    if not isinstance(backbone.encoder, Exportable):
        raise InputError(
            f"{backbone.spec} cannot be exported: {backbone.encoder.modality.nouns} are prepared by code "
            "that is not torch's. Use `tunnelprobe predict`."
        )
    interface, saved = backbone.encoder.interface(), io.BytesIO()
    _check_folder(out, interface.files)
    traced = trace_program(predictor.embedder, interface, predictor.linear.rounded(torch.float32))
    tally.add()
    with exporting(backbone.spec):
        torch.export.save(traced, saved)
        saved.seek(0)
        program = torch.export.load(saved).module()
        difference = _compare(program, predictor, interface)
    tally.add()
    measured = _costs(program, traced.module(), predictor, interface)
    with replacing(out / PROGRAM) as temporary:
        temporary.write_bytes(saved.getbuffer())
        write_json(out / DESCRIPTION, _describe(predictor, interface))
        for name, text in interface.files.items():
            (out / name).write_text(text, encoding="utf-8")
    tally.add()
    named = {name: predictor.row[name] for name in ("backbone", "dataset", "layer")}
    return pl.DataFrame([named | measured | {"bytes": saved.getbuffer().nbytes, "difference": difference}])


def _check_folder(out: Path, names: Iterable[str]) -> None:
    """An earlier export is replaced, and no other file is."""
    if not (nearest := next(one for one in (out, *out.absolute().parents) if one.exists())).is_dir():
        raise InputError(
            Flag("out"), f" {out} cannot be a folder, since {nearest} is a file. Choose another."
        )
    with suppress(OSError, ValueError, TypeError):
        if _MARKER in json.loads((out / DESCRIPTION).read_bytes()):
            return
    for name in (name for name in names if (out / name).exists()):
        raise InputError(Flag("out"), f" {out} has a {name} that is not from export. Choose another folder.")


def _compare(program: nn.Module, predictor: Predictor, interface: Interface) -> float:
    """The largest difference from `predict` in float32, on other batch sizes than were traced."""
    embedder = replace(predictor.embedder, precision="float32")
    trials = [interface.trial(count) for count in _CHECKED_BATCHES]
    with embedder.open(_CPU) as forward:
        features = torch.cat([forward.features(embedder.backbone.encoder, [values]) for values, _ in trials])
    expected = predictor.linear(features)
    with exact_float32():
        found = torch.cat([program(*arguments) for _, arguments in trials])
    # Generated inputs may all get nearly the same outputs, and the backbone's own rounding is no fault.
    summed_terms = features.double().abs() @ predictor.linear.weight.abs().T
    rounding = _ROUNDING * float(summed_terms.max()) + torch.finfo(found.dtype).eps * float(found.abs().max())
    scale = max(float(expected.max() - expected.min()), rounding / _TOLERANCE, sys.float_info.min)
    difference = float((found - expected).abs().max()) / scale
    if not difference <= _TOLERANCE:
        cause = f"its program differs from predict by {difference:.2g} of the outputs' range"
        raise refusal(embedder.backbone.spec, cause)
    return difference


def _costs(
    program: nn.Module, traced: nn.Module, predictor: Predictor, interface: Interface
) -> dict[str, Any]:
    backbone, arguments = predictor.embedder.backbone, interface.trial(_TIMED_ROWS)[1]

    def seconds(run: Callable[[], object]) -> float:
        start = time.perf_counter()
        run()
        return (time.perf_counter() - start) / _TIMED_ROWS

    with borrowed(backbone.module, _CPU), torch.no_grad():
        passes = lambda: program(*arguments), lambda: backbone(interface.inputs(*arguments))
        cut, whole = zip(*(map(seconds, passes) for _ in range(_TIMED_PASSES)), strict=True)  # in turns
    return {
        "parameters": _count(traced) - _count(predictor.linear),
        "probe_parameters": _count(predictor.linear),
        "backbone_parameters": _count(backbone.module),
        "seconds": min(cut),
        "backbone_seconds": min(whole),
    }


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _describe(predictor: Predictor, interface: Interface) -> dict[str, Any]:
    return {
        _MARKER: 1,
        "task": predictor.task,
        "classes": predictor.classes,
        "arguments": dict(interface.arguments),
        "preparation": dict(interface.preparation),
        "output": _MEANINGS[predictor.task],
        "logits": predictor.gives_logits,
        "model": predictor.embedder.backbone.spec,
        **{name: predictor.row[name] for name in _DESCRIBED},
        "caveats": caveats_of(predictor.row),
        "pooling": [layer.pooling for layer in predictor.embedder.plan.layers],
        "versions": {"tunnelprobe": __version__, "torch": str(torch.__version__)},
    }
