"""The layers of a model of texts or clips: its embedding, and then the output of each block.

They are found in two steps:

1. `embedding_and_blocks` starts from the blocks of structure.py, and joins those that one item of a list
   holds, such as a transformer's attention and feed-forward blocks.
2. `reconcile_with_hidden_states` checks the result against the `hidden_states` that a transformers model
   returns. Those are the layers as the model's makers count them, so where the two differ, they decide.
   They do differ in Gemma 4 and XLM.
"""

from collections import Counter

from torch import nn

from tunnelprobe.backbones.tracing.axes import N_TRIAL_INPUTS
from tunnelprobe.backbones.tracing.structure import is_join
from tunnelprobe.backbones.tracing.trace import PASSING_ON, Call, Node, Port, Trace

# Parts of the names of the operations that normalise, such as layer_norm and rsqrt.
_NORMALISING = ("norm", "sqrt", "pow")
# The operations by which a model zeroes its padding after its last module has run, as XLM does.
_MASKING = ("mul_", "__imul__")


def embedding_and_blocks(trace: Trace, ports: list[Port]) -> list[Port]:
    """Return the ports of a model's embedding and its blocks, given those of `Structure.auto`.

    The embedding is what the first block takes. The last block is read after any closing norm.
    """
    calls = list(trace.root.descendants())
    blocks = _whole_blocks(trace, ports, calls)
    if not blocks:
        for call in calls:
            if isinstance(call.module, nn.Embedding) and call.output.node:
                return list(dict.fromkeys([call.output, *ports]))
        return list(dict.fromkeys(ports))
    embedding = _embedding_port(calls, blocks[0].input)
    inner = [block.output for block in blocks[:-1]]
    return [embedding, *inner, _after_closing_norm(trace, calls, blocks[-1].output)]


def reconcile_with_hidden_states(trace: Trace, ports: list[Port]) -> list[Port]:
    """Return `ports` if they agree with the model's hidden states, and else the ports of those states."""
    port_by_origin = _best_ports(trace)
    for port in ports:
        if port.node is not None:
            port_by_origin[_origin(port.node)] = port

    states = []
    for node in trace.hidden_states:
        origin = _origin(node)
        if origin not in port_by_origin and origin.op in _MASKING:
            origin = _origin(origin.parents[0])
        if origin in port_by_origin and port_by_origin[origin] not in states:
            states.append(port_by_origin[origin])

    if len(states) < 2 or _agrees_with_states(ports, states):
        return ports
    return states


def stream_layout(trace: Trace, port: Port) -> str | None:
    """Return the layout of a hidden state with several streams, S, at each token, and else None.

    Gemma 3n has such states. A token's streams are stored side by side.
    """
    if port.node is None or port.shape is None or len(port.shape) != 4:
        return None
    if _origin(port.node) not in map(_origin, trace.hidden_states):
        return None
    batch_and_tokens = (N_TRIAL_INPUTS, trace.nodes[0].shape[1])
    if port.shape[:2] == batch_and_tokens:
        return "BTSC"
    if port.shape[1:3] == batch_and_tokens:
        return "SBTC"
    return None


def _whole_blocks(trace: Trace, ports: list[Port], calls: list[Call]) -> list[Call]:
    """Return the list items that hold the blocks among `ports`, or the blocks themselves if none does."""
    blocks = [port.call for port in ports if port.side == "output" and _has_shortcut(trace, port.call)]
    n_calls_by_class = Counter(type(call.module) for call in calls)
    items = []
    for block in blocks:
        item = _enclosing_list_item(block, n_calls_by_class)
        if item is not None and item not in items:
            items.append(item)
    return items or blocks


def _has_shortcut(trace: Trace, call: Call) -> bool:
    return any(map(is_join, trace.nodes_in(call))) and call.input.shape is not None


def _enclosing_list_item(block: Call, n_calls_by_class: Counter[type[nn.Module]]) -> Call | None:
    """Return the outermost list item around a block whose class runs more than once, or else the nearest."""
    items = [call for call in block.lineage() if call.is_list_item]
    for item in reversed(items):
        module_class = type(item.module)
        if n_calls_by_class[module_class] > 1 and module_class is not nn.Sequential:
            return item
    return items[0] if items else None


def _embedding_port(calls: list[Call], first_block_input: Port) -> Port:
    """Return the output of the module that made the first block's input, or else that input itself."""
    embedding = first_block_input.node
    for call in calls:
        made_it = call.output.node is embedding and call.input.node is not embedding
        # A dropout only passes on what it takes, so it would be a poor name for the embedding.
        if made_it and not isinstance(call.module, nn.Dropout):
            return call.output
    return first_block_input


def _after_closing_norm(trace: Trace, calls: list[Call], last_block_output: Port) -> Port:
    """Return the output of the norm that follows the last block, or the block's if there is no such norm."""
    for call in calls:
        if call.input.time > last_block_output.time and _only_normalises(trace, call, last_block_output):
            return call.output
    return last_block_output


def _only_normalises(trace: Trace, call: Call, port: Port) -> bool:
    """Return whether a call does nothing but normalise the tensor at a port."""
    if call.input.node is not port.node or call.output.shape != port.shape or trace.products_in(call):
        return False
    return any(word in node.op for node in trace.nodes_in(call) for word in _NORMALISING)


def _agrees_with_states(ports: list[Port], states: list[Port]) -> bool:
    """Return whether `ports` end at the model's output, take nothing from inside a block, and miss no block.

    They need not be equal, since models differ in whether they report their embedding, and their last block
    before its norm.
    """
    if not ports or ports[-1] is not states[-1]:
        return False
    if any(port not in states and not _is_list_item_output(port) for port in ports[1:]):
        return False
    required = states[:-1] if ports[0] in states else states[:-2]
    return not any(port not in ports and _is_output_within_list(port) for port in required)


def _is_list_item_output(port: Port) -> bool:
    return port.side == "output" and port.call.is_list_item


def _is_output_within_list(port: Port) -> bool:
    """Return whether a port is the output of an item of a list, or of a part of one."""
    return port.side == "output" and any(name.isdigit() for name in port.call.path.split("."))


def _origin(node: Node) -> Node:
    """Return the node that computed a tensor's values, before any operations that only passed them on."""
    while len(node.parents) == 1 and node.op in PASSING_ON and len(node.shape) == len(node.parents[0].shape):
        node = node.parents[0]
    return node


def _best_ports(trace: Trace) -> dict[Node, Port]:
    """Return the best place to tap each origin.

    That is the output of the outermost module that made it. Failing that, it is the input of a module that
    takes it, by preference an item of a list.
    """
    calls = list(trace.root.descendants())
    ports: dict[Node, Port] = {}
    for call in calls:
        if call.output.node is not None and not isinstance(call.module, nn.Dropout):
            origin = _origin(call.output.node)
            if origin.index >= call.start:
                ports.setdefault(origin, call.output)
    list_items_first = sorted(calls, key=lambda call: not call.is_list_item)
    for call in list_items_first:
        if call.input.node is not None:
            ports.setdefault(_origin(call.input.node), call.input)
    return ports
