"""Variables that hold memory on some paths only. Where paths meet they become values, which `+=` cannot update."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tkdsl.ir.core import Value
from tkdsl.language.scope import current
from tkdsl.language.values import Array, Stored, same_kind


@dataclass(frozen=True, eq=False)
class Chosen(Array):
    """A value that was read from one of `memories`, on some path."""

    memories: frozenset[Value] = frozenset()


def mark_chosen(merged: Mapping[str, Any], *paths: Mapping[str, Any]) -> dict[str, Any]:
    """The variables after a join, given what each path held."""
    scope, marked = current(), {}
    for name, item in merged.items():
        sources = [path.get(name) for path in paths]
        is_same = any(item is source for source in sources)
        marked[name] = item if is_same else scope.aliases.made_at((scope.location, name), _marked(item, sources))
    return marked


def _marked(item: Any, sources: list[Any]) -> Any:
    if any(item is source for source in sources):
        return item
    if isinstance(item, tuple | list):
        alike = [source for source in sources if isinstance(source, tuple | list) and len(source) == len(item)]
        return same_kind(item, (_marked(part, [source[i] for source in alike]) for i, part in enumerate(item)))
    memories = frozenset(memory for source in sources for memory in _memories(source))
    chosen = Chosen(item.value, memories=memories) if memories and isinstance(item, Array) else item
    return current().aliases.share(chosen, sources)


def _memories(item: Any) -> frozenset[Value]:
    if isinstance(item, Stored) and item.memory is not None:
        return frozenset([item.memory])
    return item.memories if isinstance(item, Chosen) else frozenset()
