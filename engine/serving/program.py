"""A backbone up to some layers, their pooling and a probe, as one graph that holds only what it reads."""

import io
import logging
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from tunnelprobe.backbones.backbone import borrowed, main_tensor
from tunnelprobe.backbones.layers import Layer
from tunnelprobe.data.interface import Interface
from tunnelprobe.errors import Flag, InputError
from tunnelprobe.extraction.embedding import Embedder

_TORCH_OWN = ("aten", "prims", "higher_order")


class _Reached(BaseException):
    """Not an Exception, so that no handler in the model can swallow it."""


class _Cut(nn.Module):
    """The taps of extraction, less the checks and memory formats that would fix a graph's sizes."""

    def __init__(self, embedder: Embedder, interface: Interface, linear: nn.Linear) -> None:
        super().__init__()
        self.backbone, self.probe = embedder.backbone.module, linear
        self._run, self._layers, self._inputs = embedder.backbone, embedder.plan.layers, interface.inputs

    def forward(self, *arguments: Tensor) -> Tensor:
        inputs, counts, features = self._inputs(*arguments), Counter[str](), dict[str, Tensor]()

        def take(layer: Layer, module: nn.Module, *passed: object) -> None:
            counts[layer.name] += 1
            if counts[layer.name] != layer.call:
                return
            tensor = main_tensor(passed if layer.side == "input" else passed[1])
            assert tensor is not None
            if layer.norm is not None:
                tensor = self.backbone.get_submodule(layer.norm).forward(tensor)
            features[layer.name] = layer.pooled(tensor, inputs.mask)
            if len(features) == len(self._layers):
                raise _Reached

        # The tracer's own `__call__` keeps a stack of modules, which an early end leaves unbalanced.
        untracked = patch.object(nn.Module, "__call__", nn.Module._wrapped_call_impl)
        with ExitStack() as hooks, untracked, suppress(_Reached):
            for layer in self._layers:
                module, hook = self.backbone.get_submodule(layer.module), partial(take, layer)
                hooks.enter_context(
                    module.register_forward_pre_hook(hook, with_kwargs=True)
                    if layer.side == "input"
                    else module.register_forward_hook(hook)
                )
            self._run(inputs)
        outputs: Tensor = self.probe(torch.cat([features[layer.name] for layer in self._layers], 1))
        return outputs


def trace_program(embedder: Embedder, interface: Interface, linear: nn.Linear) -> ExportedProgram:
    """The first trace holds every weight of the backbone. The second is of its graph, less the unread."""
    arguments = interface.trial(3)[1]
    axes = {0: Dim.DYNAMIC} | ({1: Dim.DYNAMIC} if interface.any_length else {})
    shapes = torch.export.ShapesCollection()
    for argument in arguments:
        shapes[argument] = axes
    with borrowed(embedder.backbone.module, torch.device("cpu")), exporting(embedder.backbone.spec):
        whole = torch.export.export(_Cut(embedder, interface, linear), arguments, dynamic_shapes=shapes)
        program = torch.export.export(_pruned(whole), arguments, dynamic_shapes=shapes)
    program.example_inputs = tuple(one.new_zeros(()).expand(one.shape) for one in arguments), {}  # no bytes
    for part in program.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # paths and source lines of this machine
            if getattr(node.target, "namespace", "aten") not in _TORCH_OWN:
                raise refusal(embedder.backbone.spec, f"it calls {node.target}, which is not part of torch")
    return program


def _pruned(program: ExportedProgram) -> torch.fx.GraphModule:
    module = program.module(check_guards=False)
    module.graph.eliminate_dead_code()
    return torch.fx.GraphModule(module, module.graph)  # it takes only the attributes that its graph reads


def refusal(spec: str, cause: str) -> InputError:
    return InputError(
        f"{spec} cannot be exported: {cause}. Try an earlier ",
        Flag("layer"),
        ", or use `tunnelprobe predict`.",
    )


@contextmanager
def exporting(spec: str) -> Iterator[None]:
    """torch.export fails in many ways, and prints whole graphs as it does."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    except (InputError, OSError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200].rstrip(". ")
        raise refusal(spec, f"torch.export cannot follow it ({type(error).__name__}: {cause})") from error
    finally:
        logging.disable(before)
