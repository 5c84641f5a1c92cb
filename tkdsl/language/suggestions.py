"""What to write in place of the names that people bring from NumPy, torch and Triton."""

from __future__ import annotations

import difflib
import sys
from collections.abc import Collection
from types import ModuleType

import numpy as np

_ADVICE = {
    "program_id num_programs blockIdx threadIdx": "there are no program ids: write `for m in tk.grid(tk.tiles(M)):`",
    "load make_block_ptr advance": "there are no pointers or masks: read with `x[m, n]`, where `m` and `n` are tiles",
    "store": "there are no pointers or masks: write `out[m, n] = value`, where `m` and `n` are tiles",
    "cdiv": "`tk.tiles(n)` covers a ragged range by itself; otherwise write `(a + b - 1) // b`",
    "constexpr": "make it a keyword-only parameter, after `*`",
    "static_range": "use `range`; a loop over a tuple or list unrolls",
    "static_assert device_assert": "use `assert`",
    "static_print device_print": "use `print`",
    "debug_barrier syncthreads": "there are no threads: statements run in order, and one grid ends before the next",
    "mm bmm": "use `a @ b`",
    "inner": "use `a @ b.T`",
    "to float half double long int type cast": "convert with `.astype(dtype)`",
    "view": "use `.reshape(shape)`, or `.bitcast(dtype)` to keep the bits",
    "unsqueeze": "add an axis with `None`, as in `x[:, None]`",
    "permute trans t": "use `.T`, `.mT` or `.transpose(axes)`",
    "expand": "use `tk.broadcast_to`",
    "contiguous device cuda cpu numpy": "leave it out: a kernel's values have no layout or device",
    "clone": "use `.copy()`",
    "detach": "pass the tensor a second time, detached before the call",
    "item": "index it, as in `x[0]`; a scalar needs no conversion",
    "numel": "use `.size`",
    "dim": "use `.ndim`",
    "stride strides data_ptr": "there are no strides or pointers: index each axis, as in `x[m, n]`",
    "cat hstack vstack join": "use `tk.concatenate`",
    "clamp": "use `tk.clip`",
    "values indices": "`max` and `min` give just the values; their positions are `argmax` and `argmin`",
    "masked_fill select": "use `tk.where(condition, a, b)`",
    "masked_fill_": "write `x[...] = tk.where(mask, value, x)`",
    "gather index_select": "index with an integer array, as in `x[ids]`, or use `tk.take_along_axis`",
    "scatter_add index_add at": "use `tk.atomic_add(out[ids], values)`",
    "partition argpartition kthvalue": "use `tk.topk(x, k, largest=False)`",
    "bucketize digitize": "use `tk.searchsorted(edges, x)`",
    "associative_scan": "use `tk.scan(combine, xs, axis)`",
    "sub mul div neg": "use an operator",
    "add_ sub_ mul_ div_": "use `+=`, `-=`, `*=` or `/=`",
    "nonzero unique masked_select": "its size would depend on data: keep a mask, and use `tk.where(mask, a, b)`",
    "chunk": "use `tk.array_split`",
    "diag": "use `tk.diagonal`, or `tk.where(tk.eye(n), v, 0)` to make a matrix",
    "cummax cummin": "use `tk.scan(tk.maximum, x, axis)`, or `tk.minimum`",
    "fill fill_ zero_ copy_": "store into it, as in `x[...] = value`",
    "nn math": "the functions stand directly under `tk`, as in `tk.relu`",
    "random uniform rand_like": "use `tk.rand(seed, index)`",
    "randn": "`tk.rand(seed, index)` is uniform: make normal numbers from two of them, by the Box-Muller transform",
    "tensor": "use `tk.asarray`",
    "begin": "use `.start`",
    "end": "use `.stop`",
}
_BY_NAME = {name: advice for names, advice in _ADVICE.items() for name in names.split()}
KEYWORDS = {"dim": "axis", "keepdim": "keepdims", "keep_dims": "keepdims", "input_precision": "precision"}


def advice_for(name: str, known: Collection[str], prefix: str = "") -> str | None:
    """`known` holds the names that do exist, each written after `prefix`."""
    if name in known:
        return f"use `{prefix}{name}`"
    close = difflib.get_close_matches(name, known, 1)
    return _BY_NAME.get(name) or (f"did you mean `{prefix}{close[0]}`?" if close else None)


def advice_for_attribute(owner: object, name: str) -> str:
    """A name that NumPy has is no misspelling: whoever writes `tk.sinc` does not mean `tk.sin`."""
    if owner is sys.modules["tkdsl"] and name in np.__all__ and not has_advice(name):
        return "the language lacks this part of NumPy: write it with the `tk.*` functions, in a plain helper"
    names = getattr(owner, "__all__", dir(owner)) if isinstance(owner, ModuleType) else dir(owner)
    return advice_for(name, names) or "check its spelling"


def public_names() -> Collection[str]:
    """The names in `tk`. They are looked up in `sys.modules`, because an import would be circular."""
    return sys.modules["tkdsl"].__all__  # type: ignore[no-any-return]


def has_advice(name: str) -> bool:
    return name in _BY_NAME
