"""What each word of `--layers` selects.

`--layers` is a list of *selectors*. Each is one of these:

- `auto` or `convs`, a module's path or a glob of paths, perhaps with `@input` after it to take inputs;
- `attention`, `mlp` or `heads`, for that part of every block of a transformer (parts.py);
- a head's name, or a glob of such names.
"""

import logging
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import cached_property

from tunnelprobe.backbones.tracing.plan import Layer
from tunnelprobe.backbones.tracing.trace import Call, Port
from tunnelprobe.backbones.tracing.traced import HEADS_INFIX, INPUT_SUFFIX, Tap, TracedBackbone, storable_name
from tunnelprobe.errors import Flag, InputError, suggest, warn
from tunnelprobe.places import ATTENTION, HEAD, MLP, PART_OF_WORD, RESIDUAL, Place

_PART_NOUNS = {ATTENTION: "Attention", MLP: "The feed-forward network", HEAD: "Heads"}

logger = logging.getLogger(__name__)


class Selector:
    """Finds the taps that the selectors of `--layers` name."""

    def __init__(self, traced: TracedBackbone, pooling: str, build: Callable[[Tap], Layer]) -> None:
        """`build` makes the layer of a tap, or raises InputError if there can be none."""
        self._traced = traced
        self._pooling = pooling
        self._build = build
        self._spec = traced.backbone.spec

    def select(self, selector: str) -> list[Tap]:
        """Return the taps that one selector names. Raise InputError if there are none."""
        if self._names_a_part(selector):
            return self._taps_of_part(selector)
        if self._names_heads(selector):
            return self._matching_heads(selector)
        return [Tap(port) for port in self._select_ports(selector)]

    def places(self, taps_by_selector: dict[str, list[Tap]]) -> dict[Tap, Place]:
        """Return the place of every part of a transformer, if these selectors ask for layers by their parts.

        They do if one names a part or a head, or if the layers begin with those of `auto`. Layers that are
        only named by their modules have no places, and are numbered as they run.
        """
        selectors = list(taps_by_selector)
        if any(map(self._names_a_part, selectors)) or any(map(self._names_heads, selectors)):
            return self._places | self._place_before_closing_norm(set().union(*taps_by_selector.values()))
        if "auto" not in selectors or self._traced.follows_paper:
            return {}
        auto = taps_by_selector["auto"]
        others = set().union(*taps_by_selector.values()).difference(auto)
        has_others_between = any(tap.order < auto[-1].order for tap in others)
        if has_others_between and not others <= self._places.keys():
            return {}
        return self._places

    def last_port(self, ports: list[Port], taps_by_selector: dict[str, list[Tap]]) -> Port | None:
        """Return the one of `ports` that counts as the backbone's last layer, or None if none does.

        Tunnel metrics compare the best layer with this one, so a mere branch of a block must not count.
        """
        if self._traced.follows_paper:
            paper_ports = self._auto_ports()
            if paper_ports and paper_ports[-1] in ports:
                return paper_ports[-1]

        # The best is the last block's output, and the next best is the last of all convolutions.
        end = self._traced.structure.end
        for port in reversed(ports):
            if port.node is end:
                return port
        for selector, selected in taps_by_selector.items():
            if selector in ("convs", f"convs{INPUT_SUFFIX}"):
                return selected[-1].port

        # Otherwise it is the first tensor after the last block that the classifier has not yet read.
        for port in ports:
            node = port.node
            if end is None or node is None or node.index <= end.index:
                continue
            if node.last_product == end.last_product or node.depth < self._traced.trace.result.depth:
                return port
        return None

    # The parts of a transformer

    def _names_a_part(self, selector: str) -> bool:
        """Return whether a selector is the word for a part. A module whose whole path is that word wins."""
        return selector in PART_OF_WORD and selector not in self._traced.n_calls

    def _names_heads(self, selector: str) -> bool:
        """Return whether a selector is a head's name or a glob of such names, and matches no module."""
        return HEADS_INFIX in selector and not self._matching_calls(selector.removesuffix(INPUT_SUFFIX))

    @cached_property
    def _places(self) -> dict[Tap, Place]:
        """The place of each layer of `auto`, and of each of the parts that were found in its block."""
        skipped = self._skipped_stem()
        blocks = [block for block in self._traced.blocks if block.output is not skipped]
        places = {}
        for depth, block in enumerate(blocks, start=1):
            places[Tap(block.output)] = Place(depth, RESIDUAL)
            if block.attention is not None:
                places[Tap(block.attention)] = Place(depth, ATTENTION)
            if block.mlp is not None:
                places[Tap(block.mlp)] = Place(depth, MLP)
            for head in block.heads or ():
                places[Tap(head.heads.port, head)] = Place(depth, HEAD, head.number)

        last_depths = {place.part: place.depth for place in places.values()}
        structure = self._traced.structure
        if blocks and blocks[-1].output.node is not structure.end:  # the last block cannot be tapped
            return places
        for tap, place in places.items():
            places[tap] = place._replace(is_last=place.depth == last_depths[place.part])
        return places

    def _place_before_closing_norm(self, taps: set[Tap]) -> dict[Tap, Place]:
        """Return the place of the last block's own output, if `taps` has it and not the norm that follows."""
        outputs = [block.output for block in self._traced.blocks[-2:]]
        if len(outputs) < 2 or Tap(outputs[1]) in taps or outputs[1].call.input.node is outputs[0].node:
            return {}
        place = self._places[Tap(outputs[1])]._replace(is_last=False)
        for tap in sorted(taps, key=lambda tap: tap.order, reverse=True):
            if tap.port.node is outputs[1].call.input.node and tap not in self._places:
                return {tap: place}
        return {}

    def _taps_of_part(self, selector: str) -> list[Tap]:
        """Return the taps of one part in every block. Raise InputError if none is found."""
        part = PART_OF_WORD[selector]
        taps = [tap for tap, place in self._places.items() if place.part == part]
        if not taps:
            raise InputError(Flag("layers"), f" {selector}: ", self._why_no_part(part))
        self._warn_of_unread_attention(part, taps)
        return taps

    def _warn_of_unread_attention(self, part: str, taps: list[Tap]) -> None:
        """Warn if some blocks attend and yet gave none of these taps, since their curve would have gaps."""
        n_attending = sum(block.attends for block in self._traced.blocks)
        n_found = len({tap.port for tap in taps})
        if n_found < n_attending:
            warn(
                f"{_PART_NOUNS[part]} can be read in only {n_found} of the {n_attending} blocks of "
                f"{self._spec} that have attention. `tunnelprobe layers` lists them."
            )

    def _why_no_part(self, part: str) -> str:
        """Return the end of the message for a part that no block has."""
        if not self._traced.blocks:
            return f"{self._spec} has no attention, and so no such part. Use auto, or name modules."
        if part != HEAD:
            return (
                f"the blocks of {self._spec} have no one such branch that a module returns. Name the modules "
                f"to tap. {suggest('', map(storable_name, self._traced.n_calls))}"
            )
        has_attention = any(place.part == ATTENTION for place in self._places.values())
        return (
            f"no module of {self._spec} takes its heads side by side, text by text or image by image, so "
            "they cannot be read. That is so with torch's MultiheadAttention, and with attention in windows. "
            f"Use {'attention' if has_attention else 'auto'}."
        )

    def _matching_heads(self, pattern: str) -> list[Tap]:
        """Return the heads that a name or a glob matches. Raise InputError if it matches none."""
        heads = {self._traced.name_of(tap): tap for tap in self._places if tap.head is not None}
        if not heads:
            raise InputError(Flag("layers"), f" {pattern}: ", self._why_no_part(HEAD))
        matches = [tap for name, tap in heads.items() if fnmatchcase(name, pattern)]
        if not matches:
            raise InputError(
                Flag("layers"), f" {pattern} matches no head of {self._spec}. {suggest(pattern, heads)}"
            )
        return matches

    # Blocks, convolutions and modules

    def _select_ports(self, selector: str) -> list[Port]:
        """Return the ports of `auto`, of `convs`, or of a module's path or a glob."""
        pattern = selector.removesuffix(INPUT_SUFFIX)
        wants_inputs = pattern != selector
        if pattern in ("auto", "convs"):
            ports = self._auto_ports() if pattern == "auto" else self._traced.structure.convolutions
            if not ports:
                raise InputError(
                    Flag("layers"),
                    f" {pattern} finds no layer in {self._spec}. Name the modules to tap. ",
                    suggest("", map(storable_name, self._traced.n_calls)),
                )
            return [port.call.input for port in ports] if wants_inputs else ports

        ports = [call.input if wants_inputs else call.output for call in self._matching_calls(pattern)]
        is_glob = any(character in pattern for character in "*?[")
        if is_glob:
            ports = self._usable_ports(ports)
        if not ports:
            raise InputError(Flag("layers"), f" {selector}", self._why_nothing_matches(pattern))
        return ports

    def _auto_ports(self) -> list[Port]:
        """Return the ports of `--layers auto`, which depend on the protocol and the pooling.

        The paper's authors released no code for downloaded models, so for those we follow its text.
        """
        traced = self._traced
        structure = traced.structure
        taps = traced.paper_taps
        if taps is not None:
            calls = [call for call in traced.calls if call.path in taps.paths]
            return [call.input if taps.side == "input" else call.output for call in calls]
        if traced.follows_paper and traced.family == "cnn":
            return structure.convolutions
        if structure.auto and structure.auto[-1].node is not structure.end:
            warn(
                f"No module of {self._spec} takes or returns its last block's output, so --layers "
                "auto ends before it and no tunnel can be measured. Pass that tensor through an nn.Identity."
            )
        return [port for port in structure.auto if port is not self._skipped_stem()]

    def _skipped_stem(self) -> Port | None:
        """Return the stem if `auto` leaves it out. The paper reads none, and its class token is constant."""
        is_skipped = self._traced.follows_paper or self._pooling in ("cls", "both")
        return self._traced.structure.stem if is_skipped else None

    def _matching_calls(self, pattern: str) -> list[Call]:
        """Return the calls that a path or a glob matches.

        A `*` stays within one level of names, unless nothing matches there. A `**` spans levels.
        """
        matches = []
        for call in self._traced.calls:
            name = storable_name(call.path)
            if "@" in pattern:
                name += f"@{call.number}"
            if pattern == call.path or fnmatchcase(name, pattern):
                matches.append(call)
        if "**" in pattern:
            return matches
        at_same_level = [call for call in matches if call.path.count(".") == pattern.count(".")]
        return at_same_level or matches

    def _usable_ports(self, ports: list[Port]) -> list[Port]:
        """Return those of a glob's ports that make a layer. If none does, raise the first one's error."""
        usable = []
        problems = []
        for port in ports:
            try:
                self._build(Tap(port))
            except InputError as problem:
                problems.append(problem)
            else:
                usable.append(port)
        if problems and not usable:
            raise problems[0]
        if problems:
            logger.info("Left out %d matching layers that cannot be tapped. %s", len(problems), problems[0])
        return usable

    def _why_nothing_matches(self, pattern: str) -> str:
        """Return the end of the message for a pattern that matches no call."""
        n_calls = self._traced.n_calls
        path = pattern.partition("@")[0]
        if path in n_calls:
            return f": {path} has calls @1 to @{n_calls[path]}, and the side {INPUT_SUFFIX}."
        running = list(map(storable_name, n_calls))
        if path and path in dict(self._traced.backbone.module.named_modules()):
            its_parts_run = any(name.startswith(f"{path}.") for name in running)
            hint = f"Its parts do: try '{path}.*'." if its_parts_run else suggest(path, running)
            return f": this module of {self._spec} never runs in a forward pass. {hint}"
        return f" matches no module of {self._spec}. {suggest(path, running)}"
