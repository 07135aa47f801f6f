"""A backbone with all that its trial pass showed, and the names that its layers get.

A layer is named by the path of its module. `PATH@2` is a module's second call, `PATH@input` its input, and
`PATH.heads.3` the fourth head of an attention module.
"""

import re
from collections import Counter
from functools import cached_property
from typing import NamedTuple

from tunnelprobe.backbones.backbone import Backbone
from tunnelprobe.backbones.loading.paper_models import paper_taps
from tunnelprobe.backbones.tracing.hidden_states import embedding_and_blocks, reconcile_with_hidden_states
from tunnelprobe.backbones.tracing.parts import BlockParts, Head, attends, find_parts
from tunnelprobe.backbones.tracing.structure import collapse_adapters, find_structure
from tunnelprobe.backbones.tracing.trace import Call, Port, trace_backbone

INPUT_SUFFIX = "@input"
HEADS_INFIX = ".heads."


class Tap(NamedTuple):
    """What one layer reads: the tensor at a port, or one head's channels of it."""

    port: Port
    head: Head | None = None

    @property
    def order(self) -> tuple[int, int]:
        """The key that sorts taps as a pass reaches them."""
        return (self.port.time, -1 if self.head is None else self.head.number)


class TracedBackbone:
    """A backbone, with what its trial pass showed.

    Attributes:
        follows_paper: Whether the protocol asks for the layers that the paper's authors read.
        paper_taps: Those layers, if it does and the backbone is one of the paper's networks.
        calls: Every call of a module, in order.
        n_calls: How often each module ran, by its path.
        image_size: The height and width of the input, or nothing for texts and clips.
        ends_in_tokens: Whether the last block gives tokens, and not maps.
    """

    def __init__(self, backbone: Backbone, *, follows_paper: bool) -> None:
        self.backbone = backbone
        self.trace = trace_backbone(backbone)
        collapse_adapters(self.trace)
        self.structure = find_structure(self.trace)
        self.image_size: tuple[int, ...] = ()
        if backbone.encoder.varies_in_length:
            ports = embedding_and_blocks(self.trace, self.structure.auto)
            self.structure = self.structure.with_auto(reconcile_with_hidden_states(self.trace, ports))
        else:
            self.image_size = self.trace.nodes[0].shape[2:]
        self.follows_paper = follows_paper
        self.paper_taps = paper_taps(backbone.module) if follows_paper else None
        self.calls = list(self.trace.root.descendants())
        self.n_calls = Counter(call.path for call in self.calls)
        end = self.structure.end
        self.ends_in_tokens = end is not None and len(end.shape) == 3

    @property
    def family(self) -> str:
        """It is "vit" if the backbone ends in tokens or attends before its last layer, and else "cnn"."""
        if self.ends_in_tokens:
            return "vit"
        end = self.structure.end
        for node in self.trace.nodes[: end.index if end else 0]:
            if not node.in_head and ("attention" in node.op or "softmax" in node.op):
                return "vit"
        return "cnn"

    @cached_property
    def blocks(self) -> list[BlockParts]:
        """The parts of each of the structure's `auto` layers. Without attention, there are none."""
        return find_parts(self.trace, self.structure.auto) if attends(self.trace) else []

    def name_of(self, tap: Tap) -> str:
        """Return a layer's name: its module's path, its call if there are several, and its side or head."""
        if tap.head is not None:
            return f"{self._name_of_call(tap.head.heads.attention)}{HEADS_INFIX}{tap.head.number}"
        name = self._name_of_call(tap.port.call)
        return name + INPUT_SUFFIX if tap.port.side == "input" else name

    def _name_of_call(self, call: Call) -> str:
        name = storable_name(call.path)
        return f"{name}@{call.number}" if self.n_calls[call.path] > 1 else name


def storable_name(path: str) -> str:
    """Return a module's path in a form that can name a file and a Zarr node."""
    name = re.sub(r"[^\w.-]", "_", path)
    return re.sub(r"^__", "_", name)  # Zarr reserves the names that begin so
