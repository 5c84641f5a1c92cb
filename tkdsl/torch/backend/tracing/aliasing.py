"""Dynamo does not guard against two inputs that share memory, though a graph that writes one has assumed otherwise."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch

_log = logging.getLogger("tkdsl.torch")
_storage = torch._C._storage_address


def mutated_inputs(inputs: Sequence[Any]) -> list[int]:
    """Asked while AOTAutograd compiles a forward graph. Where it has merged inputs, it has seen their aliasing."""
    infos = torch._guards.TracingContext.get().fw_metadata.input_info
    return [i for i, info in enumerate(infos) if info.mutates_data] if len(infos) == len(inputs) else []


def unless_aliased(
    compiled: Callable[..., Any], module: Any, inputs: Sequence[Any], written: Sequence[int]
) -> Callable[..., Any]:
    """Torch runs Dynamo's own graph for a call in which a written input shares its storage for the first time."""
    plain = (torch.Tensor, torch.nn.Parameter)
    positions = [i for i, x in enumerate(inputs) if written and type(x) in plain and x.layout is torch.strided]
    storages = [_storage(inputs[i]) for i in positions]
    counts, changed = Counter(storages), set(written)
    alone = [n for n, i in enumerate(positions) if i in changed and counts[storages[n]] == 1]
    if not alone or len(positions) < 2:
        return compiled
    tensors_of, count, warned = itemgetter(*positions), len(positions), list[bool]()

    def run(*args: Any) -> Any:
        now = list(map(_storage, tensors_of(args)))
        if len(set(now)) < count and max(map(Counter(now).__getitem__, map(now.__getitem__, alone))) > 1:
            if not warned:
                warned.append(True)
                _log.warning("leaving a call to torch: an input that it writes shares its storage with another")
            return module.forward(*args)
        return compiled(*args)

    return run
