"""Runs candidates on scratch copies of the arrays that a kernel writes, so that the caller's are only read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tkdsl.backends.interface import Replay, View, word_of
from tkdsl.ir.core import Function, Value
from tkdsl.ir.dtypes import DType, uint8
from tkdsl.runtime.arguments import Given
from tkdsl.runtime.tuning.devices import Device
from tkdsl.runtime.variants import Variant

POISONS = (0xFF, 0x5A)  # bytes: NaN in every float, and then another, for an integer may rightly be all ones
ALIGNMENT = 1024  # that a stand-in shares with its array
TOLERANCES = {8: 1e-9, 4: 1e-3, 2: 3e-2, 1: 0.25}  # between two schedules, by the bytes of the narrowest float
Outputs = dict[tuple[str, int], NDArray[Any]]  # by name and poison


class Bench:
    def __init__(self, device: Device, variant: Variant, given: Sequence[Given]) -> None:
        self.device = device
        self.given = list(given)
        self.tolerance = _tolerance(variant.function)
        self.allocations: dict[tuple[Any, ...], View] = {}  # reused, so that no timing includes fresh pages
        self.written: dict[str, tuple[View, View | None]] = {}  # a stand-in, and the array if its old values count
        for source, parameter in zip(variant.sources, variant.function.parameters):
            if source in variant.written and isinstance(view := given[source], View) and 0 not in view.shape:
                self.given[source] = stand_in = self._stand_in(view)
                self.written[parameter.name] = stand_in, view if _is_read(parameter, variant.function) else None

    def outputs_of(self, variant: Variant) -> Outputs:
        """What it returns and writes, starting from memory that is poisoned wherever old values should not matter."""
        outputs: Outputs = {}
        for poison in POISONS:
            replay, words, results = self._ready(variant, poison)
            replay.run(words)
            views = {f"result {i}": view for i, view in enumerate(results)}
            views |= {f"`{name}`": stand_in for name, (stand_in, _) in self.written.items()}
            outputs |= {(name, poison): self._read(view) for name, view in views.items()}
            if all(view.dtype.is_float for view in views.values()):
                break
        return outputs

    def disagreement(self, outputs: Outputs, trusted: Outputs) -> str | None:
        for key, expected in trusted.items():
            if wrong := np.count_nonzero(_differ(outputs[key], expected, self.tolerance)):
                return f"{wrong:,} of {expected.size:,} elements of {key[0]} are unwritten or differ"
        return None

    def seconds_of(self, variant: Variant, calls: int) -> float:
        """The mean time of this many consecutive calls."""
        replay, words, _ = self._ready(variant)
        return self.device.seconds_of(replay, words, calls) / calls

    def _ready(self, variant: Variant, poison: int | None = None) -> tuple[Replay, list[int], list[View]]:
        """Prepare a call up to its launch. Returns its replay, its argument words and its results."""
        call = variant.call(self.given, variant.formals.bind(self.given))
        replay: Replay = variant.executable.replay(call)  # type: ignore[union-attr]
        arrays = [
            self._allocate(number, *shaped) for number, shaped in enumerate((*replay.results, *replay.temporaries))
        ]
        for view, original in (*self.written.values(), *((view, None) for view in arrays if 0 not in view.shape)):
            start, nbytes = _block_of(view)
            if original:
                self.device.copy(start, _block_of(original)[0], nbytes)
            elif poison is not None:
                self.device.fill(start, poison, nbytes)
        words = list(map(word_of, (*call.arguments, *arrays)))
        return replay, words, arrays[: len(replay.results)]

    def _allocate(self, number: int, shape: tuple[int, ...], dtype: DType) -> View:
        if (key := (number, shape, dtype)) not in self.allocations:
            self.allocations[key] = self.device.allocate(shape, dtype)
        return self.allocations[key]

    def _stand_in(self, view: View) -> View:
        """With the same strides and alignment, so that it takes the same code and the same time."""
        start, nbytes = _block_of(view)
        memory = self.device.allocate((nbytes + ALIGNMENT,), uint8)
        pointer = memory.pointer + (start - memory.pointer) % ALIGNMENT + view.pointer - start
        return View(memory.owner, pointer, view.dtype, view.shape, view.strides, view.device)

    def _read(self, view: View) -> NDArray[Any]:
        if 0 in view.shape:
            return np.empty(view.shape, view.dtype.dtype)
        start, nbytes = _block_of(view)
        steps = [stride * view.dtype.itemsize for stride in view.strides]
        dtype = np.uint8 if view.dtype.name == "bool" else view.dtype.dtype  # which would hide the poison
        return np.ndarray(view.shape, dtype, self.device.read(start, nbytes), view.pointer - start, steps)


def _block_of(view: View) -> tuple[int, int]:
    """The lowest address of a view, and the bytes from there to its end."""
    low, high = view.span()
    return view.pointer + low, high - low


def _is_read(parameter: Value, function: Function) -> bool:
    users = (op for op in function.body.walk() if parameter in op.operands)
    return any(op.name not in ("store", "scatter") or op.attributes.get("combine") for op in users)


def _tolerance(function: Function) -> float:
    ops = list(function.body.walk())
    widths = [value.dtype.itemsize for op in ops for value in op.results if value.dtype.is_float]
    return TOLERANCES[min(widths + [2 for op in ops if "precision" in op.attributes], default=8)]


def _differ(actual: NDArray[Any], expected: NDArray[Any], tolerance: float) -> Any:
    if expected.dtype.kind in "iu":
        return actual != expected
    actual, expected = (x.astype(np.float32) if x.itemsize < 4 else x for x in (actual, expected))
    sizes = np.abs(expected[np.isfinite(expected)])
    with np.errstate(all="ignore"):
        typical = sizes.mean(dtype=np.float64) if sizes.size else 0
        return ~np.isclose(actual, expected, tolerance, tolerance * typical, equal_nan=True)
