"""A layer with a low-rank adapter is still one layer. Its trace would pass for a block with a shortcut."""

from tunnelprobe.backbones.tracing import Call, Node, Trace

_LINEAR = ("linear", "conv", "matmul", "__matmul__")
_NOT_LINEAR = ("elu", "tanh", "sigmoid", "silu", "swish", "mish", "soft", "norm", "pool", "cat", "opaque")


def merge_adapters(trace: Trace) -> None:
    """Redraw each adapted layer as its own product, straight from its input to its output."""
    adapted = [(call, base) for call in trace.root.descendants() if (base := _own_product(trace, call))]
    for call, base in adapted:  # the innermost comes last, and is the layer's own module
        for node in trace.nodes[call.start : call.stop]:
            node.call = call
            if node is not base:
                node.op, node.kernel = "adapter", 0
                node.parents = (base,) if node is call.output.node else node.parents[:1]
    for node in trace.nodes[1:] if adapted else ():
        node.count_products()


def _own_product(trace: Trace, call: Call) -> Node | None:
    """In a call that only adds a narrow linear detour to one product, that product."""
    nodes, output = trace.nodes[call.start : call.stop], call.output.node
    products = [node for node in nodes if node.is_product]
    if output is None or call.n_inputs != 1 or len(products) < 3:
        return None
    if not all(node.op.startswith(_LINEAR) and len(node.parents) == 1 for node in products):
        return None
    if any(word in node.op for node in nodes for word in _NOT_LINEAR):
        return None
    first = [node for node in products if node.parents[0].product < call.start]
    narrow = {node.index for node in first if sum(node.shape) < sum(output.shape)}
    whole = [node for node in first if node.shape == output.shape]
    detours = all(node in first or node.parents[0].product in narrow for node in products)
    shortcut = any(len(node.parents) > 1 and call.input.node in node.parents for node in nodes)
    return whole[0] if whole and narrow and detours and not shortcut else None
