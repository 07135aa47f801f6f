"""What a forward pass may change in a module besides its weights, saved so that it can be put back.

BigBird swaps its attention modules for good when it meets a short text, Reformer writes to its configuration,
and transformers leaves hooks behind once it has been asked for hidden states.
"""

from operator import is_
from typing import Any

from torch import nn


class SavedState:
    """The attributes, children, buffers, hooks and configuration of a module and of all its parts.

    It holds references, and no copies, so it does not undo a write into a tensor.
    """

    def __init__(self, module: nn.Module) -> None:
        tables: dict[int, dict[Any, Any]] = {}
        for part in module.modules():
            for table in _tables_of(part):
                tables[id(table)] = table
        self._saved = [(table, dict(table)) for table in tables.values()]

    def restore(self) -> None:
        for table, before in self._saved:
            if len(table) != len(before) or not all(map(is_, table.values(), before.values())):
                table.clear()
                table.update(before)


def _tables_of(part: nn.Module) -> list[dict[Any, Any]]:
    attributes = vars(part)
    names = ("_modules", "_buffers", "_forward_hooks", "_forward_pre_hooks")
    tables = [attributes, *(attributes.get(name) for name in names)]
    tables.append(getattr(attributes.get("config"), "__dict__", None))
    return [table for table in tables if isinstance(table, dict)]  # TorchScript has wrappers in their place
