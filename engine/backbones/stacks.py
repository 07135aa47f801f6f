"""The layers of a model of texts or clips: its embedding and its blocks, as `hidden_states` has them.

They are the blocks that `Structure` finds, joined where one item of a list holds both the attention and the
feed-forward block. What the first takes is the embedding, and the last is read after any closing norm.
"""

from collections import Counter

from torch import nn

from tunnelprobe.backbones.structure import is_join
from tunnelprobe.backbones.tracing import Call, Port, Trace

_NORMING = ("norm", "sqrt", "pow")  # parts of names: layer_norm, rsqrt


def sequence_layers(trace: Trace, found: list[Port]) -> list[Port]:
    """`found` is what `Structure` gives."""
    calls = list(trace.root.descendants())
    blocks = [port.call for port in found if port.side == "output" and _has_shortcut(trace, port.call)]
    kinds = Counter(type(call.module) for call in calls)
    blocks = list(dict.fromkeys(item for block in blocks if (item := _item(block, kinds)))) or blocks
    if not blocks:
        tables = [call.output for call in calls if isinstance(call.module, nn.Embedding) and call.output.node]
        return list(dict.fromkeys([*tables[:1], *found]))
    start, end = blocks[0].input, blocks[-1].output
    # A dropout only passes on what it takes, so it would be a poor name for the embedding.
    makers = (
        call.output
        for call in calls
        if call.output.node is start.node
        and call.input.node is not start.node
        and not isinstance(call.module, nn.Dropout)
    )
    norms = (call.output for call in calls if call.input.time > end.time and _norms(trace, call, end))
    return [next(makers, start), *(block.output for block in blocks[:-1]), next(norms, end)]


def _has_shortcut(trace: Trace, call: Call) -> bool:
    return any(map(is_join, trace.nodes[call.start : call.stop])) and call.input.shape is not None


def _item(block: Call, kinds: Counter[type[nn.Module]]) -> Call | None:
    """Of the list items around a block, the outermost whose kind runs more than once; else the nearest."""
    items = [call for call in block.lineage() if call.path.rpartition(".")[2].isdigit()]
    repeated = [
        call for call in items if kinds[type(call.module)] > 1 and type(call.module) is not nn.Sequential
    ]
    return repeated[-1] if repeated else next(iter(items), None)


def _norms(trace: Trace, call: Call, before: Port) -> bool:
    """Whether a call does nothing but normalise that tensor."""
    nodes = trace.nodes[call.start : call.stop]
    same = call.input.node is before.node and call.output.shape == before.shape
    normalises = any(word in node.op for node in nodes for word in _NORMING)
    return same and normalises and not any(node.is_product for node in nodes)
