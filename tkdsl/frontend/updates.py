"""Updates in place. `+=` writes memory and local arrays, rebinds any other value, and is an error where it is lost."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tkdsl.errors import CompileError, Location
from tkdsl.frontend.control_flow.conditional_memory import Chosen
from tkdsl.frontend.liveness import unread_updates
from tkdsl.frontend.operators import elements, operate
from tkdsl.frontend.purity import leaves
from tkdsl.frontend.statements import Statements
from tkdsl.ir.builder import size_of
from tkdsl.ir.core import Value
from tkdsl.language.indexing import loads_stores
from tkdsl.language.indexing.local_arrays import Local, local_behind
from tkdsl.language.indexing.masks import Masked
from tkdsl.language.indexing.views import Padded, merges_transposed_axes
from tkdsl.language.values import Array, Stored, is_weak, what


def is_memory(item: Any) -> bool:
    return isinstance(item, Stored) and item.memory is not None


def is_updated_in_place(item: Any) -> bool:
    return is_memory(item) or (local_behind(item) is not None and not item.is_endless)


def _lost(node: ast.AugAssign, location: Location | None) -> CompileError:
    return CompileError(
        f"this update is lost: `{ast.unparse(node.target)}` is a value and not memory, and nothing reads it again",
        location,
        "indexing gives a copy: update the array itself, as in `x[i] *= 2`, or use the new value",
    )


def _refuse_truncation(old: Any, new: Any) -> None:
    if new.dtype.kind > old.dtype.kind:
        raise CompileError(
            f"cannot update {what(old)} in place with {what(new)}",
            hint="make the array with the result's dtype; for a new array, write `x = x + ...`",
        )


class Updates(Statements):
    is_parallel = False  # whether an enclosing grid may have several iterations

    def execute_AugAssign(self, node: ast.AugAssign) -> None:
        target = node.target
        if isinstance(target, ast.Subscript):
            self._update_item(node, self.writable(self.evaluate(target.value)), self.evaluate(target.slice))
            return
        old = self.evaluate(target)
        new = self._updated(node, old, self.evaluate(node.value))
        if new is old:
            return
        definition = self.frame.definition
        is_mutable = isinstance(old, Array | Stored | list | dict) and not is_weak(old)
        if is_mutable and isinstance(definition, ast.FunctionDef) and node in unread_updates(definition):
            raise _lost(node, self.scope.location)
        if is_mutable and isinstance(new, Array):
            self.rebound[new.value] = node, self.scope.location
        self.assign(target, self.made_by(node, self.aliases.share(new, [old])))

    def _update_item(self, node: ast.AugAssign, owner: Any, index: Any) -> None:
        masked, is_array = Masked.of(owner, index), isinstance(owner, Stored)
        old = masked.read() if masked else (loads_stores.get_item if is_array else self.subscript)(owner, index)
        given = self.evaluate(node.value)
        if masked:
            masked.require_uniform(given)
        new = self._updated(node, old, given)
        if is_array and old.shape:  # NumPy, too, converts a single element
            _refuse_truncation(old, new)
        if masked:
            masked.assign(new)
        elif new is not old:
            self.store(owner, index, self.made_by(node, self.aliases.share(new, [] if is_array else [old])))

    def writable(self, owner: Any) -> Any:
        if isinstance(owner, Padded) and isinstance(owner.base, Array):
            return replace(owner, base=self.writable(owner.base))
        if isinstance(owner, Array) and owner.shape:
            memories = (x for x in self.aliases.sharing(owner) if isinstance(x, Value))
            if any(map(self._is_visible, memories)):
                raise CompileError(
                    f"cannot store into {what(owner)}, which is a value and not memory, though NumPy's may be a view",
                    hint="to change the memory, store with one subscript (`x[h, m] = v`); "
                    "to change a copy, make one with `x[h].copy()`",
                )
            if not self.aliases.note_assignment(owner):
                raise CompileError(f"cannot tell what shares this {what(owner)}", hint="assign into a `.copy()` of it")
            return Local.holding(owner)  # It only lets this parse go on, to find the other assignments.
        if (local := local_behind(owner)) and local.allocation in self.aliases.allocations:
            self._refuse_stale_copies(local)
        return owner

    def _refuse_stale_copies(self, local: Local) -> None:
        shared = self.aliases.sharing(local)
        for name, item in self._variables():
            if local_behind(item) is not local and not shared.isdisjoint(self.aliases.sharing(item)):
                raise CompileError(
                    f"`{name}` may or may not share elements with this array, so this assignment is ambiguous",
                    hint=f"make one of the two with `.copy()`, or `del {name}` first",
                )

    def _variables(self) -> Iterator[tuple[str, Any]]:
        for frame in (*self.callers, self.frame):
            yield from ((name, leaf) for name, item in frame.variables.items() for leaf in leaves(item))

    def execute_Expr(self, node: ast.Expr) -> None:
        """A helper may return what it updated to a caller that drops it."""
        dropped = self.evaluate(node.value)
        if isinstance(dropped, Array) and getattr(getattr(node.value, "func", None), "attr", None) == "sort":
            raise CompileError("`sort` gives a sorted copy, which nothing uses", hint="write `x[...] = tk.sort(x)`")
        values = (leaf.value for leaf in leaves(dropped) if isinstance(leaf, Array) and leaf.value in self.rebound)
        for value in values:
            if not any(value in op.inputs() for op in self.scope.block.walk()):
                raise _lost(*self.rebound[value])

    def _updated(self, node: ast.AugAssign, old: Any, given: Any) -> Any:
        """The result, which is `old` itself where that was updated in place."""
        if isinstance(old, list) and isinstance(node.op, ast.Add) and id(old) in self.made_in:
            self.check_mutable(old)
            old.extend(elements(given))
            return old
        if isinstance(old, Chosen) and any(map(self._is_visible, old.memories)):
            name = ast.unparse(node.target)
            raise CompileError(
                f"cannot update `{name}` in place, because which array it is depends on a run-time branch or loop",
                hint=f"update each array under its own name; for a new array, write `{name} = {name} + ...`",
            )
        new = operate(type(node.op), old, given)
        if not is_updated_in_place(old):
            return new
        _refuse_truncation(old, new)
        if merges_transposed_axes(old):
            name = ast.unparse(node.target)
            raise CompileError(
                f"`{name}` is a view of memory here, and would be a copy in NumPy, so this update is ambiguous",
                hint=f"for a new array, write `{name} = {name} + ...`; to update the memory, `{name}[...] += ...`",
            )
        is_shared = is_memory(old) or (isinstance(old, Local) and old.may_be_memory)
        if is_shared and self.is_parallel and not self._may_run_once(old):
            raise CompileError(
                f"`{ast.unparse(node.target)}` is updated as a whole inside a grid, whose iterations would race",
                hint="use `tk.atomic_add`, index it with the grid's variables, or accumulate in a plain `for`",
            )
        loads_stores.set_item(self.writable(old), ..., new)
        self.updated.update(filter(None, [old.memory]))
        return old

    def _may_run_once(self, memory: Stored) -> bool:
        """Whether a branch, such as `if i == 0`, selects one iteration."""
        tests = [condition.made_by("eq") for condition in self.scope.conditions]
        on_positions = any(test and all(size_of(side) is not None for side in test.operands) for test in tests)
        return on_positions or (memory.is_argument and bool(tests))

    def _is_visible(self, memory: Value) -> bool:
        """Whether the caller, or some variable, would see an update of it."""
        return memory.producer is None or any(is_memory(x) and x.memory is memory for _, x in self._variables())
