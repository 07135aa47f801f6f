"""The parts of a transformer's blocks: attention, the feed-forward network, and attention's heads.

They are found from how data flows, with these terms beside those of structure.py:

- The *stream* is the route from a block's input to its output that passes the fewest products.
- A *branch* is a tensor that is added to the stream. Its part is tapped there, after any norm of its own, so
  a block's input and its two parts sum to its output, unless the block normalises the stream itself.
- *Attending* is the product of attention weights and values. The branch that does it is the attention.
- The *projection* is the next product. Each head is a slice of its input (Li et al. 2023). So under
  grouped-query attention there is one for each query head.

A name is used for one thing only: to tell the feed-forward network from a further branch, such as a
convolution or a state-space mixer.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from torch import nn

from tunnelprobe.backbones.tracing.axes import N_TRIAL_INPUTS
from tunnelprobe.backbones.tracing.structure import SUMS
from tunnelprobe.backbones.tracing.trace import PASSING_ON, Call, Node, Port, Trace

_FUSED_ATTENTION = ("scaled_dot_product_attention", "multi_head_attention_forward")
# Parts of the names of the operations that multiply two tensors as matrices.
_MATRIX_PRODUCTS = ("matmul", "bmm", "einsum")
_SCALING = ("mul", "__mul__", "__rmul__", "mul_", "__imul__")
_MERGING = ("view", "reshape", "flatten")
_FEED_FORWARD_NAME = re.compile(r"mlp|ffn|moe|feed_?forward", re.IGNORECASE)


@dataclass(frozen=True)
class Heads:
    """The heads of one block, which lie side by side in the channels of one tensor."""

    attention: Call  # the innermost module that both attends and projects; the heads are named after it
    port: Port  # the projection's input
    count: int
    width: int  # of one head

    def __iter__(self) -> Iterator["Head"]:
        return (Head(self, number) for number in range(self.count))


@dataclass(frozen=True)
class Head:
    """One of a block's heads."""

    heads: Heads
    number: int  # counted from 0

    @property
    def channels(self) -> range:
        """Its channels in the projection's input."""
        return range(self.number * self.heads.width, (self.number + 1) * self.heads.width)


@dataclass(frozen=True)
class BlockParts:
    """Where the parts of one block can be tapped. A part that it lacks, or that no hook can read, is None."""

    output: Port
    attends: bool
    attention: Port | None
    mlp: Port | None
    heads: Heads | None


def attends(trace: Trace) -> bool:
    """Return whether a traced network has any attention."""
    return any(map(_is_attending, trace.nodes))


def find_parts(trace: Trace, outputs: list[Port]) -> list[BlockParts]:
    """Return the parts of the block that ends at each of these ports, which are those of `--layers auto`."""
    finder = _PartFinder(trace)
    blocks = []
    start = trace.nodes[0]
    for output in outputs:
        blocks.append(finder.parts_between(start, output))
        start = output.node or start
    return blocks


@dataclass(frozen=True)
class _Branch:
    """A tensor that is added to the stream, and the nodes off the stream that it is computed from."""

    end: Node
    nodes: frozenset[Node]

    @property
    def attending(self) -> list[Node]:
        """The nodes in which the branch attends."""
        return [node for node in self.nodes if _is_attending(node)]

    @property
    def after_attending(self) -> list[Node]:
        """The nodes of the branch that are computed from those, in order."""
        reached = set(self.attending)
        later = []
        for node in sorted(self.nodes, key=lambda node: node.index):
            if not reached.isdisjoint(node.parents):
                reached.add(node)
                later.append(node)
        return later

    @property
    def does_more_than_attend(self) -> bool:
        """Whether more products than the projection follow, as in the bottleneck of MobileBERT."""
        return sum(node.is_product for node in self.after_attending) > 1


class _PartFinder:
    """Indexes the ports of a trace, and then finds the parts of its blocks."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._made_by: dict[Node | None, Port] = {}  # the output of the outermost module that made a tensor
        self._taken_by: dict[Node | None, Port] = {}  # the input of the first module that takes it
        for call in trace.root.descendants():
            self._taken_by.setdefault(call.input.node, call.input)
            output = call.output.node
            # A dropout only passes on what it takes, so it would be a poor name for a part.
            if output is not None and output.index >= call.start and not isinstance(call.module, nn.Dropout):
                self._made_by.setdefault(output, call.output)

    def parts_between(self, start: Node, output: Port) -> BlockParts:
        """Return the parts of the block that takes `start`, and ends at `output`."""
        branches = list(_branches(self._stream(start, output.node)))
        attending = [branch for branch in branches if branch.attending]
        others = [branch for branch in branches if not branch.attending]

        attention = None
        heads = None
        if len(attending) == 1:
            attention = None if attending[0].does_more_than_attend else self._port_of(attending[0].end)
            heads = _heads_of(attending[0])
        candidates = [self._port_of(branch.end) for branch in others]
        if len(candidates) > 1 or not attending:
            candidates = [port for port in candidates if port and _FEED_FORWARD_NAME.search(port.call.path)]
        mlp = candidates[0] if len(candidates) == 1 else None
        return BlockParts(output, bool(attending), attention, mlp, heads)

    def _stream(self, start: Node, end: Node | None) -> list[Node]:
        """Return the route from `start` to `end` with the fewest products, and of those the shortest."""
        if end is None:
            return []
        costs = {start: (0, 0)}  # the products and the steps on the best route to a node
        previous: dict[Node, Node] = {}
        for node in self._trace.nodes[start.index + 1 : end.index + 1]:
            reached = [parent for parent in node.parents if parent in costs]
            if reached:
                previous[node] = min(reached, key=costs.__getitem__)
                n_products, n_steps = costs[previous[node]]
                costs[node] = (n_products + node.is_product, n_steps + 1)
        if end not in costs:
            return []
        route = [end]
        while route[-1] is not start:
            route.append(previous[route[-1]])
        return route[::-1]

    def _port_of(self, end: Node) -> Port | None:
        """Return the port of a branch: the output of the module that made it, or else a module's input.

        Since that module, the branch may have passed a dropout or a factor that does not depend on the input.
        The module may also have batch and tokens as one axis, as experts often do.
        """
        flattened = (prod(end.shape[:-1]), *end.shape[-1:])
        node = end
        while node.shape in (end.shape, flattened):
            if node in self._made_by:
                return self._made_by[node]
            if len(node.parents) > 1 or node.op not in (*PASSING_ON, *_SCALING):
                break
            node = node.parents[0]
        return self._taken_by.get(end)


def _branches(stream: list[Node]) -> Iterator[_Branch]:
    """Yield the branches that are added to a stream, in order."""
    for node in stream[1:]:
        if node.op not in SUMS:
            continue
        for parent in node.parents:
            if parent not in stream:
                yield from _split_parallel(_branch_to(parent, stream), stream)


def _branch_to(end: Node, stream: list[Node]) -> _Branch:
    """Return the branch that ends at a node. Nothing from before the block is a part of it."""
    on_stream = set(stream)
    nodes = set()
    waiting = [end]
    while waiting:
        node = waiting.pop()
        if node not in nodes and node not in on_stream and node.index > stream[0].index:
            nodes.add(node)
            waiting += node.parents
    return _Branch(end, frozenset(nodes))


def _split_parallel(branch: _Branch, stream: list[Node]) -> list[_Branch]:
    """Return the terms of a branch that is attention plus another, as in GPT-NeoX, or else the branch."""
    node = branch.end
    while len(node.parents) == 1 and node.op in (*PASSING_ON, *_SCALING):
        node = node.parents[0]
    if node.op in SUMS and len(node.parents) == 2 and node in branch.nodes:
        terms = [_branch_to(parent, stream) for parent in node.parents]
        if sum(bool(term.attending) for term in terms) == 1:
            return terms
    return [branch]


def _is_attending(node: Node) -> bool:
    """Return whether a node multiplies values by attention weights."""
    if node.op in _FUSED_ATTENTION:
        return True
    return _multiplies_two_tensors(node) and any(map(_is_attention_weights, _since_last_products(node)))


def _is_attention_weights(node: Node) -> bool:
    """Return whether a node is a softmax over tokens, and not one over experts, as a router's is.

    It then is batch × heads × tokens × tokens, or follows a product of two tensors that depend on the input.
    """
    if "softmax" not in node.op:
        return False
    is_square = len(node.shape) == 4 and node.shape[2] == node.shape[3]
    return is_square or any(map(_multiplies_two_tensors, _since_last_products(node)))


def _multiplies_two_tensors(node: Node) -> bool:
    return len(node.parents) > 1 and any(word in node.op for word in _MATRIX_PRODUCTS)


def _since_last_products(node: Node) -> set[Node]:
    """Return the nodes that a node is computed from, back to and with the last product on each route."""
    found: set[Node] = set()
    waiting = list(node.parents)
    while waiting:
        earlier = waiting.pop()
        if earlier not in found:
            found.add(earlier)
            if not earlier.is_product and not _multiplies_two_tensors(earlier):
                waiting += earlier.parents
    return found


def _heads_of(attention: _Branch) -> Heads | None:
    """Return the heads of an attention branch, or None unless a module takes them side by side."""
    later = attention.after_attending
    projection = next((node for node in later if node.is_product), None)
    if len(attention.attending) != 1 or projection is None or projection.call is None:
        return None
    attending = attention.attending[0]
    width = attending.shape[-1]
    port = projection.call.input
    merged_shapes = [node.shape for node in later[: later.index(projection)] if _merges_heads(node, width)]
    if port.node not in later or port.shape is None or port.shape not in merged_shapes:
        return None
    module = next(call for call in projection.call.lineage() if call.start <= attending.index)
    return Heads(module, port, port.shape[-1] // width, width)


def _merges_heads(node: Node, width: int) -> bool:
    """Return whether a node turns batch × tokens × heads × width into batch × tokens × channels."""
    if node.op not in _MERGING or len(node.shape) != 3:
        return False
    n_rows, n_tokens, n_channels = node.shape
    apart = (N_TRIAL_INPUTS, n_tokens, n_channels // width, width)
    return n_rows == N_TRIAL_INPUTS and node.parents[0].shape == apart
