"""Dynamo does not guard how inputs share memory, though a graph that writes one is right only as they were traced."""

from __future__ import annotations

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch._C._dynamo.guards import compute_overlapping_tensors

_log = logging.getLogger("tkdsl.torch")
_storage = torch._C._storage_address


def mutated_inputs(module: Any, inputs: Sequence[Any]) -> list[int] | None:
    """Asked while AOTAutograd compiles a forward graph. None if it has replaced overlapping inputs by their base."""
    infos = torch._guards.TracingContext.get().fw_metadata.input_info
    own = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    if len(infos) == len(own) + len(inputs):
        return [i for i, info in enumerate(infos[len(own) :]) if info.mutates_data]
    return None if any(info.mutates_data for info in infos) else []


def unless_aliased(
    compiled: Callable[..., Any], module: Any, inputs: Sequence[Any], written: Collection[int] | None
) -> Callable[..., Any]:
    """Torch runs Dynamo's own graph for a call in which a written input overlaps others in a new way."""
    plain = (torch.Tensor, torch.nn.Parameter)
    positions = [i for i, x in enumerate(inputs) if type(x) in plain and x.layout is torch.strided]
    if len(positions) < 2 or (written is not None and not written):
        return compiled
    tensors_of = itemgetter(*positions)
    changed = {n for n, i in enumerate(positions) if written is None or i in written}
    accepted = [_places(tensors_of(inputs), changed)]

    @functools.cache
    def warn() -> None:
        _log.warning("leaving a call to torch: an input that it writes overlaps another, and not as it was traced")

    def run(*args: Any) -> Any:
        tensors = tensors_of(args)
        is_apart = written is not None and len(set(map(_storage, tensors))) == len(tensors)
        if not is_apart and (places := _places(tensors, changed)) != accepted[0]:
            if written is None or _overlap(tensors, changed):
                warn()
                return module.forward(*args)
            accepted[0] = places
        return compiled(*args)

    return run


def _sharing(tensors: Sequence[Any], changed: set[int]) -> list[list[int]]:
    """The groups of tensors that share a storage with a written one."""
    groups = defaultdict(list)
    for i, storage in enumerate(map(_storage, tensors)):
        groups[storage].append(i)
    return [group for group in groups.values() if len(group) > 1 and not changed.isdisjoint(group)]


def _places(tensors: Sequence[Any], changed: set[int]) -> list[Any]:
    return [[(i, _place(tensors[i])) for i in group] for group in _sharing(tensors, changed)]


def _place(x: Any) -> Any:
    base = x.untyped_storage().nbytes() if x._base is None else _place(x._base)
    return x.storage_offset(), x.shape, x.stride(), base


def _overlap(tensors: Sequence[Any], changed: set[int]) -> bool:
    for group in _sharing(tensors, changed):
        if len({tensors[i].itemsize for i in group}) > 1:  # Torch's test counts in elements.
            return True
        if any(group[n] in changed for n in compute_overlapping_tensors([tensors[i] for i in group], symbolic=False)):
            return True
    return False
