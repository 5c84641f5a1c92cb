"""Alias analysis: which arrays would share elements in NumPy, and which of them the program assigns into.

An array has to be a `Local` from the start if it is assigned into later. So the first assignment notes the *sites* that
made the array and its bases, and the kernel is parsed again. What shares elements with a local array and is no view of
it, such as the result of a run-time branch, holds a copy. It is an error to assign while the two could disagree.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tkdsl.ir.analysis.dependence import reachable
from tkdsl.ir.core import Value
from tkdsl.language.indexing.local_arrays import Local, local_behind, may_be_copy
from tkdsl.language.values import Array, Stored, same_kind

# The functions whose results are views in NumPy. Any other gives a new array.
_VIEWS = """transpose swapaxes moveaxis matrix_transpose reshape ravel squeeze expand_dims flip diagonal unstack split
array_split broadcast_to broadcast_arrays asarray real imag einsum padded""".split()  # noqa: SIM905


def _identity(item: Any) -> Any:
    """What holds the elements: memory, a local array or a value."""
    if isinstance(item, Stored):
        return local_behind(item) or item.memory or item
    return item


def _is_array(item: Any) -> bool:
    return isinstance(item, Stored) or (isinstance(item, Array) and item.value.rank > 0)


class Aliases:
    def __init__(self) -> None:
        self.assigned: set[Hashable] = set()  # the sites whose arrays are assigned into
        self.local: frozenset[Hashable] = frozenset()  # those that were known when this parse began
        self.sites: dict[Any, Hashable] = {}
        self.bases: dict[Any, list[Any]] = {}
        self.allocations: list[Value] = []

    def start_again(self) -> bool:
        """Whether this parse has found sites that it did not treat as local. If so, it is forgotten."""
        if self.assigned == self.local:
            return False
        self.local, self.sites, self.bases, self.allocations = frozenset(self.assigned), {}, {}, []
        return True

    def made_at(self, site: Hashable, item: Any) -> Any:
        """Notes where the new arrays in `item` come from, and makes those local that will be assigned into."""
        if isinstance(item, tuple | list):
            parts = [self.made_at((site, i), x) if isinstance(x, Array | tuple) else x for i, x in enumerate(item)]
            return item if all(new is old for new, old in zip(parts, item)) else same_kind(item, parts)
        if not (isinstance(item, Array) and item.value.rank) or item in self.sites:
            return item
        self.sites[item] = site
        if site not in self.local:
            return item
        local = Local.holding(item)
        self.bases[local] = self.bases.get(item, [])
        self.allocations.append(local.allocation)
        return local

    def share(self, item: Any, sources: Iterable[Any]) -> Any:
        """Notes that a new value may have the elements of any of `sources`."""
        if isinstance(item, Array) and item.value.rank and item not in self.sites:
            self.bases[item] = [_identity(source) for source in sources if _is_array(source)]
        return item

    def copied(self, item: Any) -> Any:
        """`item` as an array that shares nothing, even if the function that gave it had nothing to compute."""
        if isinstance(item, Stored) and local_behind(item):
            return item.read()
        return replace(item) if isinstance(item, Array) and (item in self.sites or item in self.bases) else item

    def returned(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], item: Any) -> Any:
        """The result of a function of the language, as a view or a copy, whichever NumPy's is."""
        if isinstance(item, tuple | list) and any(map(_is_array, item)):
            return same_kind(item, map(functools.partial(self.returned, function, args, kwargs), item))
        name, arrays = getattr(function, "__name__", ""), list(filter(_is_array, (*args, *kwargs.values())))
        if name not in _VIEWS or kwargs.get("copy") or (name == "einsum" and len(arrays) > 1):
            return self.copied(item)
        if isinstance(item, Stored) and not (local_behind(item) and may_be_copy(item)):
            return item
        return item if any(item is x for x in arrays) else self.share(self.copied(item), arrays)

    def sharing(self, item: Any) -> set[Any]:
        """The memory, local arrays and values whose elements `item` may have."""
        return reachable([_identity(item)], lambda x: self.bases.get(x, ())) if _is_array(item) else set()

    def note_assignment(self, array: Array) -> bool:
        """False if parsing again could not make `array` local."""
        self.assigned.update(self.sites[x] for x in self.sharing(array) if x in self.sites)
        return array in self.sites and self.sites[array] not in self.local
