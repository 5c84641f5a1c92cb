"""A program with its inputs and options, and what every stage and back end makes of it."""

import linecache
import re
import traceback
import warnings
import zlib
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tkdsl as tk
from tkdsl.backends import sim

STAGES = ("tile", "scheduled")
BACK_ENDS = ("cpu", "sim")


class Input(NamedTuple):
    """An array of whole numbers from `low` to `high`. With no shape, it is the Python number `low`."""

    dtype: str
    shape: tuple | None
    low: int = 0
    high: int = 0
    layout: str = "dense"  # or aligned, transposed, offset, stepped, reversed, broadcast; or permutation, sorted

    def make(self, name):
        if self.shape is None:
            return float(self.low) if self.dtype == "float" else self.low
        random, dtype = np.random.default_rng(zlib.crc32(name.encode())), getattr(tk, self.dtype).dtype
        values = np.array(random.integers(self.low, self.high + 1, self.shape)).astype(dtype)
        if self.layout == "permutation":
            return random.permutation(self.high + 1)[: self.shape[0]].astype(dtype)
        if self.layout == "sorted":
            return np.sort(values)
        if self.layout == "dense" or not self.shape:
            return values
        if self.layout == "broadcast":
            return np.broadcast_to(values[:1], self.shape)
        *outer, last = self.shape[::-1] if self.layout == "transposed" else self.shape
        room = np.zeros((*outer, (2 * last + 16) // 16 * 16), dtype)
        part = {"offset": slice(1, last + 1), "stepped": slice(0, 2 * last, 2), "reversed": slice(last, 0, -1)}
        view = room[..., part.get(self.layout, slice(last))]
        view = view.T if self.layout == "transposed" else view
        view[...] = values
        return view


@dataclass(frozen=True)
class Case:
    source: str  # defines `program`
    inputs: dict[str, Input]
    errors: dict = field(default_factory=dict)  # by argument name or result position: how far rounding may move it
    arch: str = "sm_90a"
    schedule: dict | None = None
    seed: int | None = None  # of the simulator's interleaving

    def run(self, target):
        """Every argument and result, after running on "interpreter", a later stage of it, or a back end."""
        kernel, options = _kernel(self.source), {"arch": self.arch, "schedule": self.schedule}
        if target in STAGES:
            bound = kernel.on("interpreter", stage=target, **options)
        else:
            bound = kernel.on(target, **options) if target == "sim" else kernel.on(target)
        arguments = {name: spec.make(name) for name, spec in self.inputs.items()}
        with warnings.catch_warnings(), sim.recording(seed=self.seed):
            warnings.simplefilter("ignore", tk.PerformanceWarning)
            results = bound(*arguments.values())
        return arguments | dict(enumerate(results or ()))

    def check(self, target, expected=None):
        expected = expected or self.run("interpreter")
        for name, got in self.run(target).items():
            got, want = np.asarray(got), np.asarray(expected[name])
            assert (got.dtype, got.shape) == (want.dtype, want.shape), f"wrong type for {name}"
            if want.dtype.kind in "biu":
                np.testing.assert_array_equal(got, want, f"wrong values in {name}")
            else:
                allowed = 2 * self.errors.get(name, 0)  # both sides round
                np.testing.assert_allclose(got.astype(float), want.astype(float), 0, allowed, err_msg=f"in {name}")

    def __str__(self):
        """Python that rebuilds the case."""
        inputs = ", ".join(
            f"{name!r}: Input{tuple(spec[: 3 if spec.shape is None else 5])}" for name, spec in self.inputs.items()
        )
        errors = {name: error for name, error in self.errors.items() if error}
        return (
            f'Case(\n"""\n{self.source}""",\n{{{inputs}}},\n{errors}, {self.arch!r}, {self.schedule}, {self.seed},\n)'
        )


def kind_of(error):
    """Faults of one kind have the same type and arise in the same function."""
    while error.__cause__:
        error = error.__cause__
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "tkdsl" in Path(frame.filename).parts]
    if not frames:
        return "wrong values" if isinstance(error, AssertionError) else type(error).__name__
    if "sim" in Path(frames[-1].filename).parts:  # its faults all pass through one place
        return f"{type(error).__name__} ({getattr(error, 'hint', '') or re.sub(r'.*?: |[0-9]+', '', str(error))[:40]})"
    return f"{type(error).__name__} in {Path(frames[-1].filename).name}:{frames[-1].name}"


@lru_cache(maxsize=8)
def _kernel(source):
    file, scope = f"<program {zlib.crc32(source.encode())}>", {"tk": tk}
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), scope)
    return tk.kernel(scope["program"])
