"""A kernel under test: its signature, what its program asks of arguments, and the arguments for a case."""

from __future__ import annotations

import contextlib
import functools
import math
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.random import Generator

from tkdsl.errors import ArgumentError, BoundsError, Error, RaceError
from tkdsl.ir.dtypes import Kind, convert
from tkdsl.ir.sizes import evaluate, symbols
from tkdsl.lowering.chip import HOPPER
from tkdsl.lowering.prepare import prepare
from tkdsl.runtime.dispatch import Compiling
from tkdsl.runtime.kernel import Kernel
from tkdsl.runtime.signature import parse_signature
from tkdsl.testing.cases import Case
from tkdsl.testing.interval_arithmetic import Array
from tkdsl.testing.sizing import Sizer, Sizes
from tkdsl.testing.survey import Role, Survey
from tkdsl.testing.values import LARGE_INTEGERS, make_indices, make_offsets, make_values

# A guess at an index is tried up to this share of the axis that it seems to index, until one stays in bounds.
INDEX_SHARES = (1, 1, 1, 1 / 2, 1 / 16, 0)
LENGTH_SHARES = (16, 4, 1, None, 1 / 16, 0)  # it may be divided before it indexes; None shares the axis out
FLOAT_SCALARS = (0.5, 0.125, 1e-5, 1.0, 0.3, 2.5)
GPU_TILE, SIMULATED_OP_COST = 128, 30_000
USUAL_INTEGER = 8  # bounds a scalar that indexes nothing


class Subject:
    def __init__(self, kernel: Any, signature: str | None, constants: Mapping[str, Any] | None) -> None:
        self.kernel = Kernel(kernel)  # a copy that is never strict, since odd layouts are slow by design
        self.name = self.kernel.__name__
        self.constants = dict(constants or {})
        if (signature := getattr(kernel, "example", None) if signature is None else signature) is None:
            hint = 'pass one, such as "f32[M, N]" (`--sig`), or add `example="..."` to `@tk.kernel`'
            raise ArgumentError(f"`{self.name}` needs a signature to draw arguments from", hint=hint)
        parsed = parse_signature(signature)
        self.signature, self.tuned = signature, parsed.tuned
        self.entries = dict(zip(self.kernel._names, parsed.entries))
        function, formals = self.kernel._parse_for(self.signature, self.constants)
        self.has_complex = any(x.dtype.kind is Kind.COMPLEX for x in (*function.parameters, *function.body.yielded))
        self.survey = Survey(function)
        roles = self.survey.roles.items()
        self.roles = {value.name: role for value, role in roles if role.limits or role.accesses or role.bounds_loops}
        self.multiplied = {value.name for value in self.survey.multiplied}
        boundaries = (self.entries[name].shape or () for name, role in self.roles.items() if role.is_offsets)
        floors = {size: 2 for shape in boundaries for size in shape if isinstance(size, str)}
        self.sizer = Sizer(function, formals, parsed.tuned, floors)

    @functools.cached_property
    def _as_launched(self) -> Sizer:
        function, formals = self.kernel._parse_for(self.signature, self.constants)
        with Compiling.lock, contextlib.suppress(Error):
            function = prepare(function, formals.assumptions, HOPPER)
        (sizer := Sizer(function, formals, {}, {})).tiler.set([GPU_TILE])
        return sizer

    def simulated_cost(self, sizes: Sizes) -> float:
        """The simulator pays for each block and each loop iteration, however little of its tiles is in use."""
        return self._as_launched.cost(sizes, SIMULATED_OP_COST)

    @property
    def arrays(self) -> list[str]:
        return [name for name, entry in self.entries.items() if entry.shape is not None]

    def shape_of(self, name: str, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(sizes[size] if isinstance(size, str) else size for size in self.entries[name].shape or ())

    def guessed(self, case: Case) -> list[str]:
        """The parameters whose valid values are not known: scalars and indices that the user did not supply."""
        scalars = [name for name, entry in self.entries.items() if entry.dtype and entry.shape is None]
        return [name for name in self.entries if name in (*scalars, *self.roles) and name not in case.supplied]

    def kinds_of(self, kinds: Iterable[str]) -> list[str]:
        """Large integers need an array of integers that are data, and no `while` that might count through them."""
        dtypes = (self.entries[name].dtype for name in self.arrays if name not in self.roles)
        has_integers = any(dtype and dtype.kind is Kind.INTEGER and dtype.itemsize > 1 for dtype in dtypes)
        left_out = () if has_integers and not self.survey.has_while_loops else LARGE_INTEGERS
        return [kind for kind in kinds if kind not in left_out]

    def scattering(self, case: Case) -> list[str]:
        """The arrays of guessed indices that say where a plain store writes."""
        roles = {name: self.roles[name] for name in self.guessed(case) if name in self.roles and name in self.arrays}
        return [name for name, role in roles.items() if role.stores and not role.bounds_loops]

    def is_excused(self, error: Error, case: Case) -> bool:
        """Whether an error may be the fault of the arguments, and not of the kernel."""
        roles = {name: self.roles[name] for name in self.guessed(case) if name in self.roles}
        if isinstance(error, BoundsError):
            return any(error.location in role.accesses for role in roles.values())
        if isinstance(error, RaceError):
            sure = [name for name, role in roles.items() if role.is_offsets and self.shape_of(name, case.sizes) > (1,)]
            return any(role.stores and name not in sure for name, role in roles.items())
        return isinstance(error, ArgumentError)

    def arguments(self, case: Case, attempt: int) -> dict[str, Any]:
        """Later attempts guess more timidly."""
        return {name: self.argument(name, case, attempt) for name in self.entries}

    def argument(self, name: str, case: Case, attempt: int = 0) -> Any:
        entry, shape = self.entries[name], self.shape_of(name, case.sizes)
        if entry.dtype is None:
            return None
        rng = np.random.default_rng([case.seed, zlib.crc32(name.encode())])
        made: Any
        if name in case.supplied:
            pool = np.array(case.supplied[name], entry.dtype.dtype if entry.dtype.kind is Kind.INTEGER else None)
            made = pool.reshape(shape) if pool.size == math.prod(shape) else rng.choice(pool, shape)
        elif name in case.values or (entry.shape is not None and name not in self.roles):
            made = make_values(case.values.get(name, "normal"), entry.dtype, shape, rng)
        elif entry.dtype.is_float:
            made = FLOAT_SCALARS[(case.seed + attempt) % len(FLOAT_SCALARS)]
        elif entry.dtype.kind is Kind.BOOL:
            made = (case.seed + attempt) % 2
        else:
            made = self._guess(name, self.roles.get(name, Role()), case, attempt, rng)
        return convert(made, entry.dtype)[()] if entry.shape is None else convert(made, entry.dtype)

    def _guess(self, name: str, role: Role, case: Case, attempt: int, rng: Generator) -> Array:
        entry, shape = self.entries[name], self.shape_of(name, case.sizes)
        assert entry.dtype is not None
        known = {self.sizer.symbols[size]: n for size, n in case.sizes.items()}
        limits = [evaluate(size, known) for size in role.limits if all(symbol in known for symbol in symbols(size))]
        limit = max(min(limits, default=USUAL_INTEGER), 0)
        if role.is_offsets and len(shape) == 1:
            return make_offsets(shape[0], max(limits, default=limit) if attempt == 1 else limit, rng)
        is_bold = entry.shape is not None and (role.bounds_loops or entry.dtype.itemsize == 1)
        if (share := (LENGTH_SHARES if is_bold else INDEX_SHARES)[attempt]) is None:
            return np.diff(make_offsets(math.prod(shape) + 1, limit, rng)).reshape(shape)
        limit = min(int(limit * share), entry.dtype.limits[1])
        is_count = role.bounds_loops or (entry.shape is None and (attempt % 2 or not role.accesses))
        return make_indices(shape, limit, rng, unique=bool(role.stores) and not is_count) + int(is_count)
