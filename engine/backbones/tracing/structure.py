"""The stem, blocks and convolutions of a network, found from how data flows and never from names.

These terms add to those of trace.py:

- The *main path* is the route from the input to the result that passes the most products.
- A *join* is a sum or concatenation of routes that have passed different products, as where a branch meets
  its shortcut.
- A *block* is a piece of the main path that is built around a join, such as a residual or a transformer
  block. Most are modules. One that is written inline, as in `x = x + self.branch(x)`, is tapped where the
  next module takes it.
- A *unit* is one product, with the normalisation and activation that follow it. If those are functions such
  as `F.relu`, which no hook can see, the unit is tapped at the product's output.
- The *stem* is what comes before the first block.

Downsampling with no activation, a final 1×1 expansion, the final norm and the head are not layers. Of
parallel streams, as in HRNet and CrossViT, the main path follows the deepest.
"""

from collections import Counter
from dataclasses import dataclass
from math import prod

from torch import nn

from tunnelprobe.backbones.tracing.axes import LAYOUTS, N_TRIAL_INPUTS, layout_fits
from tunnelprobe.backbones.tracing.trace import CONCATENATIONS, Call, Node, Port, Trace, deepest_node

SUMS = ("add", "add_", "__add__", "__iadd__", "__radd__", "addcmul")
# These three match any part of an operation's name: "elu" matches relu and gelu.
_ACTIVATIONS = ("elu", "tanh", "sigmoid", "silu", "swish", "mish", "softplus")
_NOT_IN_UNIT = ("pool", "drop", "pad")
_NOT_LINEAR = ("elu", "tanh", "sigmoid", "silu", "swish", "mish", "soft", "norm", "pool", "cat", "opaque")
# The starts of the names of the products that a layer and its low-rank adapter are made of.
_LINEAR_PRODUCTS = ("linear", "conv", "matmul", "__matmul__")

_MOST_SUMS_IN_BLOCK = 4  # a module with more in a row is a stack of blocks, written as a loop
_MOST_UNITS_IN_STEM = 3
_CONVOLUTIONS_IN_PLAIN_BLOCK = range(2, 5)
_PRODUCTS_IN_ADAPTED_LAYER = 3  # at least: the layer's, and the adapter's two


@dataclass(frozen=True)
class Structure:
    """The places where a network's layers can be tapped, in the order that they run.

    Attributes:
        auto: The ports of `--layers auto`. They are the stem and the blocks or, without blocks, the units.
        stem: The first port of `auto` if that is a stem, and else None.
        end: The node at which `auto` should end. It does, unless no module takes or returns that tensor.
        convolutions: The outputs of the convolutions on the main path, for `--layers convs`. Those that
            only downsample are among them, such as ConvNeXt's three.
    """

    auto: list[Port]
    stem: Port | None
    end: Node | None
    convolutions: list[Port]

    def with_auto(self, ports: list[Port]) -> "Structure":
        """Return the structure with these ports for `auto`, the first of them as the stem."""
        if not ports:
            return Structure(ports, None, None, self.convolutions)
        return Structure(ports, ports[0], ports[-1].node, self.convolutions)


def find_structure(trace: Trace) -> Structure:
    """Return the stem, blocks and convolutions of a traced network."""
    return _StructureFinder(trace).find()


def is_join(node: Node) -> bool:
    """Return whether a node adds or concatenates tensors that have passed different products."""
    if node.op not in SUMS and node.op not in CONCATENATIONS:
        return False
    return len({parent.last_product for parent in node.parents}) > 1


@dataclass(frozen=True)
class _FoundBlock:
    """One block of the main path."""

    start: int  # the index of its first node
    end: Node
    port: Port | None  # None if no module takes or returns its output


class _StructureFinder:
    """Indexes a trace, and then searches it for blocks and units."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._main_path = _main_path(trace)
        self._place_on_path = {node: place for place, node in enumerate(self._main_path)}
        self._joins = _joins_by_owner(trace)
        self._convolutions = [node for node in self._main_path if node.kernel_cells and not node.in_head]

        # For each tensor, the first module that takes it, and the outermost one that returns it. Only a
        # module with no children or with no products counts for the latter.
        self._input_ports: dict[Node | None, Port] = {}
        self._output_ports: dict[Node | None, Port] = {}
        for call in trace.root.descendants():
            self._input_ports.setdefault(call.input.node, call.input)
            makes_a_tensor = call.stop > call.start
            if makes_a_tensor and (not call.children or not trace.products_in(call)):
                self._output_ports.setdefault(call.output.node, call.output)

    def find(self) -> Structure:
        """Return the structure: by blocks if the network has any, and else by units."""
        blocks = self._all_blocks()
        stem = None
        if blocks:
            ports = self._ports_before(blocks[0])
            stem = ports[0] if ports else None
            ports += self._ports_from_first(blocks)
        else:
            ports = self._ports_of_plain_network()

        auto = list(dict.fromkeys(port for port in ports if port is not None))
        end = auto[-1].node if auto else None
        if blocks and ports[-1] is None:
            end = blocks[-1].end
        return Structure(auto, stem, end, self._convolution_ports())

    def _convolution_ports(self) -> list[Port]:
        """Return the output of each module that computes one convolution of the main path, and no more."""
        ports = []
        for node in self._convolutions:
            call = node.call
            if call is not None and call.parent is not None and len(self._trace.products_in(call)) == 1:
                ports.append(call.output)
        return ports

    # Finding the blocks

    def _all_blocks(self) -> list[_FoundBlock]:
        """Return the network's blocks in order, or none if no block has a join.

        A network may mix blocks that have a shortcut with *plain* ones that have none, as MobileNet does.
        The first search finds those with a join. The second one also accepts the modules that are like them.
        """
        blocks = self._blocks_in(self._trace.root, block_classes=None)
        if not blocks:
            return []
        block_classes = set()
        for block in blocks:
            if block.port is not None and block.port.call in self._joins:
                block_classes.add(type(block.port.call.module))
        return self._blocks_in(self._trace.root, block_classes - {nn.Sequential})

    def _blocks_in(self, call: Call, block_classes: set[type[nn.Module]] | None) -> list[_FoundBlock]:
        """Return the blocks within a call, which may be one itself.

        Plain blocks are accepted only if `block_classes`, the classes of the known blocks, is not None.
        """
        joins = self._joins.get(call, [])
        waists = self._waists(call) if joins else []
        joins_in_series = [node for node in joins if node in waists and node in self._place_on_path]

        end = call.output.node
        if call.parent is not None and end in self._place_on_path and _is_spatial(end):
            if joins:
                is_block = self._is_single_block(call, joins_in_series)
            else:
                is_block = block_classes is not None and self._is_plain_block(call, block_classes)
            if is_block:
                return [_FoundBlock(call.start, end, call.output)]

        blocks = []
        for child in call.children:
            blocks += self._blocks_in(child, block_classes)
        for join in joins_in_series:
            if _is_spatial(join):
                blocks.append(self._inline_block(call, join, waists))
        return sorted(blocks, key=lambda block: block.end.index)

    def _waists(self, call: Call) -> list[Node]:
        """Return the nodes of a call that all of its data passes through, from the last to the first."""
        waists = []
        earliest_read = call.stop  # the first node that any later node reads
        for node in reversed(self._trace.nodes_in(call)):
            if earliest_read >= node.index:
                waists.append(node)
            if node in self._place_on_path:  # so that side outputs do not count
                for parent in node.parents:
                    earliest_read = min(earliest_read, parent.index)
        return waists

    def _is_single_block(self, call: Call, joins_in_series: list[Node]) -> bool:
        """Return whether a call that has joins is one block, and not a stack of them.

        A stack holds several residual modules of one class, or has many sums in a row.
        """
        residual_classes: Counter[type[nn.Module]] = Counter()
        for inner in call.descendants():
            if self._is_residual(inner):
                residual_classes[type(inner.module)] += 1
        repeats_a_class = max(residual_classes.values(), default=0) > 1
        n_sums = sum(node.op in SUMS for node in joins_in_series)
        return not repeats_a_class and n_sums <= _MOST_SUMS_IN_BLOCK

    def _is_residual(self, call: Call) -> bool:
        """Return whether a call adds a branch to a shortcut, and gives maps or tokens."""
        has_sum = any(node.op in SUMS for node in self._joins.get(call, []))
        return has_sum and _is_spatial(call.output.node)

    def _is_plain_block(self, call: Call, block_classes: set[type[nn.Module]]) -> bool:
        """Return whether a call without a join is a block all the same.

        It is if it has the class of a known block. It also is if it is an item of a list, other than a mere
        `Sequential`, with a few convolutions.
        """
        if any(inner in self._joins for inner in call.descendants()):
            return False
        products = self._trace.products_in(call)
        if products and type(call.module) in block_classes:
            return True
        if not call.is_list_item or isinstance(call.module, nn.Sequential):
            return False
        convolutions = [node for node in products if node.kernel_cells and not node.in_head]
        return len(convolutions) in _CONVOLUTIONS_IN_PLAIN_BLOCK

    def _inline_block(self, call: Call, join: Node, waists: list[Node]) -> _FoundBlock:
        """Return the block of a join that is written inline, as in `x = x + self.branch(x)`.

        It runs from the waist before the join to the last of any activations that follow the join.
        """
        end = join
        for node in self._path_after(join):
            if not _is_activation(node):
                break
            end = node
        port = self._output_ports.get(end) or self._input_ports.get(end)
        if port is None and call.parent is not None and call.output.node is end:
            port = call.output
        earlier_waists = [node.index for node in waists if node.index < join.index]
        start = max(earlier_waists) + 1 if earlier_waists else call.start
        return _FoundBlock(start, end, port)

    # Choosing the ports. None stands for a layer that no module takes or returns.

    def _ports_before(self, first_block: _FoundBlock) -> list[Port | None]:
        """Return the stem's port or, if many loose units come before the first block, the port of each."""
        stop = first_block.start
        products = [
            node for node in self._main_path if node.index < stop and node.is_product and not node.in_head
        ]
        units = [self._unit_port(node, stop) for node in products]

        enclosing = []  # the outputs of the modules that hold all of those products, and no block
        for call in self._trace.root.descendants():
            if products and call.start <= products[0].index and products[-1].index < call.stop <= stop:
                enclosing.append(call.output)
        if not enclosing and len(products) > _MOST_UNITS_IN_STEM:
            return units
        candidates = [port for port in (*units[-1:], *enclosing) if port and _is_spatial(port.node)]
        return [_latest(candidates)]

    def _ports_from_first(self, blocks: list[_FoundBlock]) -> list[Port | None]:
        """Return the port of each block, and of any whole convolution unit between or after them."""
        ports = []
        for block, next_block in zip(blocks, [*blocks[1:], None], strict=True):
            ports.append(block.port)
            ports += self._ports_between(block, next_block)
        return ports

    def _ports_between(self, block: _FoundBlock, next_block: _FoundBlock | None) -> list[Port]:
        """Return the ports of the convolution units between two blocks, or after the last one."""
        stop = len(self._trace.nodes) if next_block is None else next_block.start
        gap = [node for node in self._main_path if block.end.index < node.index < stop and not node.in_head]
        if not any(map(_is_activation, gap)):
            return []  # it is only downsampling
        if next_block is None and not any(node.kernel_cells > 1 for node in gap):
            return []  # 1×1 convolutions after the last block are the start of the head
        units = [self._unit_port(node, stop) for node in self._convolutions if node in gap]
        return [port for port in units if port is not None]

    def _ports_of_plain_network(self) -> list[Port | None]:
        """Return the port of each convolution's unit or, in a perceptron, of each hidden layer's."""
        products = self._convolutions
        if not products:
            products = [node for node in self._main_path if node.op == "linear"]
            if len(products) > 1:  # leave out the classifier
                products = [node for node in products if node.last_product != self._trace.result.last_product]
        return [self._unit_port(node, len(self._trace.nodes)) for node in products]

    def _unit_port(self, product: Node, stop: int) -> Port | None:
        """Return the port at the end of the unit that a product begins, before the node of index `stop`.

        That is the latest of: the product's module, the norm and activation after it, and any container
        that holds this product and no other.
        """
        assert product.call is not None
        ports = []
        if product.call.parent is not None:
            ports.append(product.call.output)

        for node in self._path_after(product):
            enters_head = node.in_head and not product.in_head
            if node.is_product or node.index >= stop or enters_head or len(node.shape) != len(product.shape):
                break
            if node in self._output_ports and not _name_has(node, _NOT_IN_UNIT):
                ports.append(self._output_ports[node])

        for call in product.call.lineage():
            if call.parent is None or call.stop > stop or len(self._trace.products_in(call)) > 1:
                break
            end = call.output.node
            if end and end.in_head == product.in_head and call.output.layout not in (None, "BC"):
                ports.append(call.output)
        return _latest(ports)

    def _path_after(self, node: Node) -> list[Node]:
        return self._main_path[self._place_on_path[node] + 1 :]


def _main_path(trace: Trace) -> list[Node]:
    """Return the nodes of the main path, from the input to the result."""
    path = [trace.result]
    while path[-1].parents:
        path.append(deepest_node(path[-1].parents))
    return path[::-1]


def _joins_by_owner(trace: Trace) -> dict[Call, list[Node]]:
    """Return the joins of each call that has any.

    A join belongs to the innermost call around it that takes one input, since the routes forked in there.
    """
    joins: dict[Call, list[Node]] = {}
    for node in filter(is_join, trace.nodes):
        assert node.call is not None
        owner = next((call for call in node.call.lineage() if call.n_inputs == 1), trace.root)
        joins.setdefault(owner, []).append(node)
    return joins


def _latest(ports: list[Port]) -> Port | None:
    return max(ports, key=lambda port: port.time, default=None)


def _name_has(node: Node, words: tuple[str, ...]) -> bool:
    return any(word in node.op for word in words)


def _is_activation(node: Node) -> bool:
    return _name_has(node, _ACTIVATIONS)


def _is_spatial(node: Node | None) -> bool:
    """Return whether a node is a map, or has more than one token, with no windows folded into its batch."""
    if node is None or node.in_head:
        return False
    if not any(layout_fits(layout, node.shape) for layout in LAYOUTS):
        return False
    channels = 1 if node.channel_axis is None else node.shape[node.channel_axis]
    return len(node.shape) == 4 or prod(node.shape) > N_TRIAL_INPUTS * channels


def collapse_adapters(trace: Trace) -> None:
    """Redraw each layer that has a low-rank adapter, such as LoRA, as the layer's product alone.

    Such a layer is still one layer, but its trace would pass for a block with a shortcut.
    """
    adapted = []
    for call in trace.root.descendants():
        product = _adapted_product(trace, call)
        if product is not None:
            adapted.append((call, product))
    if not adapted:
        return

    # A wrapper around an adapted layer counts too. The innermost call comes last, and so keeps the nodes.
    for call, product in adapted:
        for node in trace.nodes_in(call):
            node.call = call
            if node is not product:
                node.op = "adapter"
                node.kernel_cells = 0
                node.parents = (product,) if node is call.output.node else node.parents[:1]
    for node in trace.nodes[1:]:
        node.update_depth()


def _adapted_product(trace: Trace, call: Call) -> Node | None:
    """Return a call's main product if all else in it is a narrow linear detour around that, or else None."""
    nodes = trace.nodes_in(call)
    products = trace.products_in(call)
    output = call.output.node
    if output is None or call.n_inputs != 1 or len(products) < _PRODUCTS_IN_ADAPTED_LAYER:
        return None
    if not all(node.op.startswith(_LINEAR_PRODUCTS) and len(node.parents) == 1 for node in products):
        return None
    if any(_name_has(node, _NOT_LINEAR) for node in nodes):
        return None
    has_shortcut = any(len(node.parents) > 1 and call.input.node in node.parents for node in nodes)
    if has_shortcut:
        return None

    # The layer's product and the adapter's first, narrow one both read the call's input. Any other product
    # must read a narrow one.
    first_products = [node for node in products if node.parents[0].last_product < call.start]
    full_width = [node for node in first_products if node.shape == output.shape]
    narrow_indices = {node.index for node in first_products if sum(node.shape) < sum(output.shape)}
    if not full_width or not narrow_indices:
        return None
    for node in products:
        if node not in first_products and node.parents[0].last_product not in narrow_indices:
            return None
    return full_width[0]
