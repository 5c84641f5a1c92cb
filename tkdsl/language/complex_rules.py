"""Hands a function of complex numbers over to its formula in real ones. `library/complex_numbers.py` has those."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tkdsl.errors import CompileError
from tkdsl.ir.dtypes import COMPLEX_ADVICE, complex64
from tkdsl.language.scope import current

F = TypeVar("F", bound=Callable[..., Any])
_FORMULAS: dict[str, Callable[..., Any]] = {}
_SPELLINGS = {"lt": "<", "le": "<=", "floordiv": "//", "mod": "%", "and": "&", "or": "|", "xor": "^", "not": "~"}
_SPELLINGS |= {"shl": "<<", "shr": ">>"}


def is_complex(item: Any) -> bool:
    return isinstance(item, complex | np.complexfloating) or getattr(item, "dtype", None) is complex64


def formula_for(name: str) -> Callable[[F], F]:
    """Registers what the op or function `name` means where an operand is complex."""

    def register(formula: F) -> F:
        _FORMULAS[name] = formula
        return formula

    return register


def on_complex(name: str, *items: Any) -> Any:
    if name not in _FORMULAS:
        raise CompileError(f"`{_SPELLINGS.get(name, name)}` does not take complex numbers", hint=COMPLEX_ADVICE)
    return current().call(_FORMULAS[name], list(items), {})
