"""The record of one trial forward pass, from which a backbone's layers are found.

The pass is recorded in two ways at once:

- As a graph of `Node`s, one for each tensor that depends on the input, with the operation that made it.
- As a tree of `Call`s, one for each time that a module ran.

A `Port` links the two. It is the input or the output of a call, which is where a hook can read a tensor.

A *product* is an operation that multiplies matrices: a convolution, a linear layer or attention. The *head*
is the part of a network after an image's positions have been pooled away.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tunnelprobe.backbones.backbone import Backbone, main_tensor, tensors_in
from tunnelprobe.backbones.borrowing import borrowed
from tunnelprobe.backbones.tracing.axes import (
    N_TRIAL_INPUTS,
    expected_channel_axis,
    find_added_tokens,
    follow_channel_axis,
    layout_of,
)
from tunnelprobe.backbones.transformers_models import is_transformers, why_no_image_serves
from tunnelprobe.data.encoders.encoder import Inputs
from tunnelprobe.errors import InputError, warn

CONCATENATIONS = ("cat", "concat", "concatenate")
# The operations that hand on the values of one tensor, at most rearranged or without their padding.
PASSING_ON = (
    "view", "reshape", "permute", "transpose", "contiguous", "clone", "detach", "to", "float", "type_as",
    "dropout", "__getitem__",
)  # fmt: skip
# The starts of the names of products.
_PRODUCTS = (
    "conv", "linear", "addmm", "matmul", "__matmul__", "bmm", "einsum", "multi_head_attention_forward",
    "scaled_dot_product_attention",
)  # fmt: skip
# The operations that read the values of their first argument only, and the type or shape of the others.
_READS_FIRST_ONLY = ("to", "type_as", "expand_as", "view_as", "reshape_as")
# A convolution with a spatial kernel adds a little more depth than other products. So of two parallel
# convolutions, such as a block's 3×3 and its shortcut's 1×1, that one lies on the deeper path.
_SPATIAL_KERNEL_DEPTH = 1.001


@dataclass(eq=False)
class Node:
    """A tensor that depends on the backbone's input, and the operation that made it."""

    index: int  # its place in `Trace.nodes`
    op: str  # the name of the torch function
    parents: tuple["Node", ...]
    shape: tuple[int, ...]
    channel_axis: int | None  # None if it is unknown
    call: "Call | None" = None  # the innermost module that was running
    depth: float = 0  # the number of products on the longest path from the input
    last_product: int = 0  # the index of the last of those products
    in_head: bool = False
    kernel_cells: int = 0  # 9 for a 3×3 convolution, and 0 for an operation that is no convolution

    @property
    def is_product(self) -> bool:
        return self.op.startswith(_PRODUCTS)

    def update_depth(self) -> None:
        """Set `depth` and `last_product` from those of the parents."""
        deepest = max(self.parents, key=lambda node: node.depth)
        if self.is_product:
            self.depth = deepest.depth + (_SPATIAL_KERNEL_DEPTH if self.kernel_cells > 1 else 1)
            self.last_product = self.index
        else:
            self.depth = deepest.depth
            self.last_product = deepest.last_product


@dataclass(frozen=True, eq=False)
class Port:
    """The main tensor at one side of one call: a place where a layer can be tapped."""

    call: "Call"
    side: str  # "input" or "output"
    time: int  # counts the ports in the order that the pass reached them
    node: Node | None  # None if there is no tensor, or if it does not depend on the input
    shape: tuple[int, ...] | None  # None if there is no tensor
    added_tokens: dict[int, tuple[int, ...]]  # their positions in the sequences of each length so far

    @property
    def layout(self) -> str | None:
        """The tensor's axes, such as `BCHW`, or None if they are unclear."""
        return None if self.node is None else layout_of(self.node.shape, self.node.channel_axis)


@dataclass(eq=False)
class Call:
    """One run of one module. The nodes from index `start` up to `stop` were made during it."""

    path: str  # the module's name in the backbone, such as `layer1.0.conv1`
    module: nn.Module
    number: int  # counts this module's calls, from 1
    parent: "Call | None"  # None for the backbone itself
    start: int
    n_inputs: int  # the number of distinct tensors that it took, of those that depend on the input
    stop: int = 0
    children: list["Call"] = field(default_factory=list)
    input: Port = field(init=False)
    output: Port = field(init=False)

    @property
    def is_list_item(self) -> bool:
        """Whether the module is a numbered item of a container, as `blocks.3` is."""
        return self.path.rpartition(".")[2].isdigit()

    def descendants(self) -> Iterator["Call"]:
        """Yield every call inside this one, in the order that they began."""
        for child in self.children:
            yield child
            yield from child.descendants()

    def lineage(self) -> Iterator["Call"]:
        """Yield this call, and then each call around it, from the inside out."""
        yield self
        if self.parent is not None:
            yield from self.parent.lineage()


class UntrainedUse(NamedTuple):
    """When a pass used a parameter that the weights lack. A port with a later `time` comes after that."""

    time: int
    parameter: str


@dataclass(frozen=True)
class Trace:
    """The record of a trial pass."""

    root: Call  # the call of the backbone itself
    nodes: list[Node]  # in the order that they were made, from the input itself
    result: Node  # the deepest tensor that the backbone returns
    first_untrained_use: UntrainedUse | None
    hidden_states: tuple[Node, ...] = ()  # as a transformers model of texts or clips reports them

    def nodes_in(self, call: Call) -> list[Node]:
        """Return the nodes that were made during a call."""
        return self.nodes[call.start : call.stop]

    def products_in(self, call: Call) -> list[Node]:
        """Return the products that were computed during a call."""
        return [node for node in self.nodes_in(call) if node.is_product]


def trace_backbone(backbone: Backbone) -> Trace:
    """Run two of the encoder's examples through a backbone, on the device where it is, and record it."""
    device = backbone.device
    inputs = backbone.encoder.example(N_TRIAL_INPUTS).mapped(lambda tensor: tensor.to(device))
    state = backbone.module.state_dict(keep_vars=True)
    untrained_names = {id(state[name]): name for name in backbone.untrained}
    recorder = _Recorder(inputs.arguments[0], untrained_names)

    random_state = torch.get_rng_state()
    with ExitStack() as stack:
        stack.enter_context(borrowed(backbone.module, device))
        recorder.hook_into(backbone.module, stack)
        try:
            with torch.no_grad(), recorder:
                output = backbone(inputs, **_hidden_state_options(backbone))
        except Exception as error:
            refusal = backbone.encoder.failure_advice(f"{type(error).__name__}: {error}")
            if not backbone.encoder.varies_in_length:
                refusal = why_no_image_serves(backbone.module) or refusal
            raise InputError(f"{backbone.spec} ", *refusal) from error
    if not torch.equal(torch.get_rng_state(), random_state):
        _warn_of_random_features(backbone, inputs, device)

    returned = recorder.nodes_of(list(tensors_in(output)))
    result = deepest_node(returned or recorder.nodes)
    hidden_states = tuple(recorder.nodes_of(_hidden_states(output)))
    return Trace(recorder.calls[0], recorder.nodes, result, recorder.first_untrained_use, hidden_states)


def deepest_node(nodes: list[Node] | tuple[Node, ...]) -> Node:
    """Return the node that has passed the most products. Of several such nodes, return the latest."""
    return max(nodes, key=lambda node: (node.depth, node.index))


class _Recorder(TorchFunctionMode):
    """Builds a trace. While it is entered it sees every torch function, and its hooks see every module."""

    def __init__(self, model_input: Tensor, untrained_names: dict[int, str]) -> None:
        """`untrained_names` has the name of each untrained parameter, by its `id`."""
        super().__init__()
        channel_axis = 1 if model_input.ndim == 4 else None
        self.nodes = [Node(0, "input", (), tuple(model_input.shape), channel_axis)]
        self.calls: list[Call] = []
        self.first_untrained_use: UntrainedUse | None = None
        # Each tensor's node. The keys are weak, so that the tensors' memory is freed as the pass goes on.
        self._node_of: Any = WeakIdKeyDictionary({model_input: self.nodes[0]})
        self._untrained_names = untrained_names
        self._running: list[Call] = []  # the calls under way, the innermost last
        self._n_calls: Counter[str] = Counter()  # by path
        self._time = 0
        self._added_tokens: dict[int, tuple[int, ...]] = {}

    def hook_into(self, module: nn.Module, stack: ExitStack) -> None:
        """Watch the calls of a module and of all its parts, until the stack is closed."""
        for path, part in module.named_modules():
            if isinstance(part, torch.jit.ScriptModule):  # it takes no hooks
                continue
            enter = partial(self._enter_call, path)
            stack.enter_context(part.register_forward_pre_hook(enter, with_kwargs=True))
            stack.enter_context(part.register_forward_hook(self._leave_call, always_call=True))

    def nodes_of(self, tensors: list[Tensor]) -> list[Node]:
        """Return the nodes of those tensors that depend on the input."""
        return [self._node_of[tensor] for tensor in tensors if tensor in self._node_of]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """Run a torch function, and add a node for each of its outputs that depends on the input."""
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        op = getattr(func, "__name__", "")
        outputs = list(tensors_in(args[0] if op == "__setitem__" else result))
        reads_no_values = op.startswith("new_") or op.endswith("_like")  # such as `zeros_like`
        if not outputs or reads_no_values:
            return result

        inputs = list(tensors_in(args[:1] if op in _READS_FIRST_ONLY else (args, kwargs)))
        sources: dict[Node, Tensor] = {}  # those inputs that depend on the backbone's input
        for tensor in inputs:
            if id(tensor) in self._untrained_names and self.first_untrained_use is None:
                self.first_untrained_use = UntrainedUse(self._time, self._untrained_names[id(tensor)])
            if tensor in self._node_of:
                sources[self._node_of[tensor]] = tensor
        if sources:
            for output in outputs:
                self._add_node(op, (*args, *kwargs.values()), inputs, sources, output)
        return result

    def _add_node(
        self,
        op: str,
        arguments: tuple[Any, ...],
        inputs: list[Tensor],
        sources: dict[Node, Tensor],
        output: Tensor,
    ) -> None:
        """Record one output of an operation. `inputs` are all the tensors among its `arguments`."""
        shape = tuple(output.shape)
        main_source = _main_source(sources)
        axis = follow_channel_axis(op, arguments, output, sources[main_source], main_source.channel_axis)
        if axis is None:
            axis = _channel_axis_before_shuffle(main_source, shape)
        expected_axis = expected_channel_axis(op, inputs[0])
        if sources[main_source] is inputs[0] and expected_axis is not None:
            main_source.channel_axis = expected_axis  # this is surer than anything inferred on the way here

        node = Node(len(self.nodes), op, tuple(sources), shape, axis, self._running[-1])
        kernel_size = None
        if op.startswith("conv") and len(inputs) > 1:
            kernel_size = inputs[1].shape[2:]
            node.kernel_cells = kernel_size.numel()
        follows_head = all(parent.in_head for parent in sources)
        node.in_head = follows_head or _begins_head(node, output.numel(), main_source, kernel_size)
        node.update_depth()
        self.nodes.append(node)
        self._node_of[output] = node
        self._note_added_tokens(node, output, inputs)

    def _note_added_tokens(self, node: Node, output: Tensor, inputs: list[Tensor]) -> None:
        """Remember which tokens are not patches, if an operation has just put a sequence together."""
        layout = layout_of(node.shape, node.channel_axis) or ""
        if "T" not in layout or node.op not in (*CONCATENATIONS, "pad", "__setitem__"):
            return
        pieces = inputs if node.op in CONCATENATIONS else []
        positions = find_added_tokens(output, layout, pieces)
        if positions:
            n_tokens = node.shape[layout.index("T")]
            # This makes a new dictionary, because earlier ports keep the old one.
            self._added_tokens = self._added_tokens | {n_tokens: positions}

    def _enter_call(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        """Begin the record of a call. This is the hook that runs before each module."""
        self._n_calls[path] += 1
        parent = self._running[-1] if self._running else None
        sources = set(self.nodes_of(list(tensors_in((args, kwargs)))))
        call = Call(path, module, self._n_calls[path], parent, start=len(self.nodes), n_inputs=len(sources))
        call.input = self._new_port(call, "input", main_tensor((args, kwargs)))
        if parent is not None:
            parent.children.append(call)
        self.calls.append(call)
        self._running.append(call)

    def _leave_call(self, module: nn.Module, args: Any, output: Any) -> None:
        """End the record of a call. This is the hook that runs after each module."""
        call = self._running[-1]
        tensor = main_tensor(output)
        if tensor is not None and tensor not in self._node_of:
            self._add_opaque_node(call, tensor)
        call.stop = len(self.nodes)
        call.output = self._new_port(call, "output", tensor)
        self._running.pop()

    def _add_opaque_node(self, call: Call, output: Tensor) -> None:
        """Record an output that no operation was seen to make, if it depends on the input all the same.

        torch does not report what happens in a compiled extension, or in NumPy.
        """
        if call.input.node is None or not _differs_between_inputs(output):
            return
        parent = max([call.input.node, *self.nodes[call.start :]], key=lambda node: node.depth)
        node = Node(len(self.nodes), "opaque", (parent,), tuple(output.shape), None, call)
        node.update_depth()
        self.nodes.append(node)
        self._node_of[output] = node

    def _new_port(self, call: Call, side: str, tensor: Tensor | None) -> Port:
        """Return the port at one side of a call, and advance the time."""
        self._time += 1
        node = None if tensor is None else self._node_of.get(tensor)
        shape = None if tensor is None else tuple(tensor.shape)
        return Port(call, side, self._time, node, shape, self._added_tokens)


def _main_source(sources: dict[Node, Tensor]) -> Node:
    """Return the input whose axes an operation's output is taken to follow.

    One with a known channel axis is preferred, then the largest, and then the shallowest: where a branch
    meets its shortcut, the shortcut knows the axes best.
    """
    return min(sources, key=lambda node: (node.channel_axis is None, -sources[node].numel(), node.depth))


def _channel_axis_before_shuffle(node: Node, shape: tuple[int, ...]) -> int | None:
    """Return the channel axis of an earlier tensor of this shape, if no other axis has the channels' size.

    This finds the channels again after reshapes that lose track of them and then restore the shape.
    """
    while node.shape != shape and node.parents and not node.is_product:
        node = node.parents[0]
    axis = node.channel_axis
    if node.shape != shape or axis is None:
        return None
    return axis if shape[1:].count(shape[axis]) == 1 else None


def _begins_head(node: Node, n_values: int, source: Node, kernel_size: torch.Size | None) -> bool:
    """Return whether an operation reduces all the positions of `source` to one.

    Global pooling does, and so does a convolution whose kernel covers a whole map other than the image.
    """
    axis = node.channel_axis
    has_one_position = axis is None or n_values <= N_TRIAL_INPUTS * node.shape[axis]
    if not has_one_position:
        return False
    if node.shape and ("adaptive" in node.op or node.op in ("mean", "sum", "amax")):
        return n_values == N_TRIAL_INPUTS * source.shape[source.channel_axis or 0]
    return node.kernel_cells > 1 and kernel_size == source.shape[2:] and source.depth > 0


def _differs_between_inputs(tensor: Tensor) -> bool:
    return tensor.shape[:1] == (N_TRIAL_INPUTS,) and not torch.equal(tensor[0], tensor[1])


def _hidden_state_options(backbone: Backbone) -> dict[str, bool]:
    """Return the keywords that ask a transformers model of texts or clips for its hidden states."""
    if not backbone.encoder.varies_in_length or not is_transformers(backbone.module):
        return {}
    parameters = inspect.signature(backbone.module.forward).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: True for name in ("output_hidden_states", "return_dict") if takes_any or name in parameters}


def _hidden_states(output: object) -> list[Tensor]:
    """Return the hidden states in a model's output.

    `last_hidden_state` takes the place of the last one, as it already does in most models.
    """
    states = list(tensors_in(getattr(output, "hidden_states", None)))
    final = getattr(output, "last_hidden_state", None)
    if states and isinstance(final, Tensor):
        is_shortened = states[-1].ndim == 3 and final.shape[:2] != states[-1].shape[:2]  # as by an adapter
        if not is_shortened:
            states[-1] = final
    return states


def _warn_of_random_features(backbone: Backbone, inputs: Inputs, device: torch.device) -> None:
    """Warn of a backbone that drew random numbers in its trial pass.

    A model of texts or clips is spared if its output stays the same: wav2vec2 draws numbers for a dropout
    that it then skips.
    """
    if inputs.extents is None or _output_varies(backbone, inputs, device):
        warn(
            f"{backbone.spec} draws random numbers in eval mode, so its features may change from run to run. "
            "Switch its masking or functional dropout off."
        )


def _output_varies(backbone: Backbone, inputs: Inputs, device: torch.device) -> bool:
    """Return whether three passes over the same inputs give different outputs."""
    outputs = []
    with torch.no_grad(), borrowed(backbone.module, device):
        for _ in range(3):
            outputs.append([tensor.clone() for tensor in tensors_in(backbone(inputs))])
    return not all(all(map(torch.equal, outputs[0], later)) for later in outputs[1:])
