"""What a program costs: as predicted for a GPU, or as timed on this CPU."""

import time
from dataclasses import fields, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.gpu_suite.building import backward_call
from benchmarks.gpu_suite.calls import Call
from tkdsl.backends.cuda.prediction import floor_on, predict_plan
from tkdsl.lowering.floor import Floor
from tkdsl.lowering.fusion.notes import StoredNote
from tkdsl.lowering.gpu.passes import prepare_for_gpu
from tkdsl.lowering.gpu.targets import find_machine
from tkdsl.runtime.ahead_of_time import parse_call
from tkdsl.runtime.backends import find_backend

H100 = find_machine("sm_90a")


class Price(NamedTuple):
    seconds: float
    detail: str = ""
    saved_by_cache: float = 0  # at most; on a GPU only by temporaries, and on a CPU by the arguments too


def without_fusion(machine):
    class Unfused(type(machine)):
        @property
        def chip(self):
            return replace(super().chip, fuses=False)

    return Unfused(**{field.name: getattr(machine, field.name) for field in fields(machine)})


def _parsed(program):
    variant, _ = parse_call(program.kernel(), Call("", program.signature).views(), {}, program.gradient)
    return variant.function, variant.formals.assumptions


class _Pricer:
    def __init__(self):
        self.floors = {}

    def floor(self, program) -> Floor:
        if (key := str(program)) not in self.floors:
            self.floors[key] = floor_on(H100, *_parsed(program))
        return self.floors[key]


class Predicted(_Pricer):
    """A difference of less than `noise` is a launch or two, and no cliff."""

    noise, is_above_floor = 5e-6, True

    def __call__(self, program, fuses=True):
        prediction = predict_plan(*_parsed(program), H100 if fuses else without_fusion(H100))
        launches = (f"{x.starts} x {x.blocks} blocks in {x.seconds * 1e6:,.0f} us" for x in prediction.launches)
        cached = sum(nbytes for nbytes in prediction.temporaries.values() if nbytes <= H100.l2_bytes)
        detail = f"{prediction.temporary_bytes:,} temporary bytes; {', '.join(launches)}"
        return Price(prediction.seconds, detail, 2 * cached / H100.dram_bytes_per_second)

    def unfused_bounds(self, program):
        """Yields lower bounds on its time without fusion, the cheapest first. Scheduling would take far longer."""
        yield self.floor(program).seconds
        prepared = prepare_for_gpu(*_parsed(program), without_fusion(H100))
        stored = [note.nbytes for note in prepared.notes if isinstance(note, StoredNote)]
        moved = sum(nbytes + max(nbytes - H100.l2_bytes, 0) for nbytes in stored)
        launches = len(prepared.grids()) * (H100.launch_seconds - H100.launch_overlap_seconds)
        yield launches + moved / H100.dram_bytes_per_second


class Timed(_Pricer):
    noise, is_above_floor = 50e-6, False

    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def unfused_bounds(self, program):
        return [0]

    def __call__(self, program, fuses=True):
        cpu, kernel = find_backend("cpu"), program.kernel()
        backend, arguments = cpu if fuses else replace(cpu, machine=without_fusion(cpu.machine)), _arrays(program)
        bound, times = kernel._bound_to(backend), []
        call = backward_call(bound, arguments, {}) if program.gradient else partial(bound, *arguments)
        call()
        while len(times) < 3 or sum(times) < self.seconds:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return Price(min(times), "", self.floor(program).bytes / cpu.machine.chip.rates.memory)


def _arrays(program):
    import torch

    random, arrays = np.random.default_rng(0), []
    for _, axes, indexes in program.parameters.values():
        if indexes:
            arrays.append(random.integers(0, indexes.length(program.sizes), program.shape(axes), np.int32))
        else:
            arrays.append(random.standard_normal(program.shape(axes), np.float32))
    return list(map(torch.from_numpy, arrays))
