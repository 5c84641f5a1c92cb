"""A kernel that was stored, and so has IR but no source."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tkdsl.errors import ArgumentError
from tkdsl.frontend.dependencies import Dependencies
from tkdsl.ir import serialization
from tkdsl.ir.assumptions import Guard
from tkdsl.ir.core import Function, Value
from tkdsl.ir.sizes import substitute
from tkdsl.runtime.arguments import Formals
from tkdsl.runtime.derived import copy_for
from tkdsl.runtime.dispatch import Dispatcher
from tkdsl.runtime.variants import Variant


def to_stored(variant: Variant, backward: str | None = None) -> str:
    formals = variant.formals
    stored = serialization.Stored(variant.function, formals.sizes, formals.assumptions.guards, backward)
    return serialization.dumps(stored)


class Loaded(Dispatcher):
    """It takes the arguments that were present when it was stored, with their dtypes and ranks, in any layout."""

    def __init__(self, text: str) -> None:
        self.text, self.stored = text, serialization.loads(text)
        function = self.stored.function
        super().__init__([parameter.name for parameter in function.parameters])
        self.__name__ = function.name

    def _parse(self, formals: Formals, constants: Mapping[str, Any], dependencies: Dependencies) -> Function:
        function, lengths, assumptions = self.stored.function, self.stored.lengths, formals.assumptions
        given = [argument.value for argument in formals.arguments if argument.value]
        if list(map(_kind, given)) != list(map(_kind, function.parameters)) or len(formals.sizes) != len(lengths):
            kinds = ", ".join(f"{x.name}: {x.dtype} of rank {x.rank}" for x in function.parameters)
            raise self._unsuited(f"distinct arguments ({kinds})")
        renamed: dict[Any, Any] = dict(zip((*lengths, *function.parameters), (x.size for x in formals.sizes + given)))
        limits = [Guard(length.size, "<=", length.high or 0) for length in lengths]
        for guard in (*self.stored.guards, *limits):
            own = Guard(substitute(guard.left, renamed), guard.relation, substitute(guard.right, renamed))
            if not own.holds(assumptions.known | assumptions.scalars):
                raise self._unsuited(f"calls in which {guard}")
            assumptions.require(*own)
        return copy_for(formals, function, lengths)

    def _unsuited(self, suited: str) -> ArgumentError:
        hint = "export the program again, with arguments like these"
        return ArgumentError(f"`{self.__name__}` was exported for {suited}", self.stored.function.location, hint)


def _kind(parameter: Value) -> Any:
    return type(parameter.type), parameter.dtype, parameter.rank
