"""Every function, operator and dtype of the language has a probe, which gives the same result on every back end."""

from collections import namedtuple
from types import ModuleType

import numpy as np
import pytest
from ir.probes import GROUPS, SHAPE
from library.calls import CALLS, QUESTIONS

import tkdsl as tk
from tkdsl.ir import serialization
from tkdsl.ir.core import Stage
from tkdsl.ir.ops import OPS, exchange, tile_lists  # noqa: F401  (These two add their ops when they are imported.)
from tkdsl.ir.ops.counters import COUNTER_OPS
from tkdsl.ir.text import to_text
from tkdsl.runtime.loaded import Loaded, to_stored

BACKENDS = {"interpreter": {"stage": "tile"}, "cpu": {}, "sim": {"arch": "sm_90a"}}  # `sim` also assembles the cubin
PROBES = {name: probe for group in GROUPS.values() for name, probe in group.items()}
Memory = namedtuple("Memory", "spare bytes numbers")


@tk.kernel
def batch(x, i, spare, bytes, numbers, *, probes):
    assert x.shape == i.shape == bytes.shape == numbers.shape == SHAPE and spare.shape[1] == 16
    out = tk.empty((len(probes), *SHAPE))
    for _ in tk.grid(1):
        for row, probe in enumerate(probes):
            out[row] = probe(x[...], i[...], Memory(spare, bytes, numbers))
    return out


def arguments():
    random = np.random.default_rng(0)
    x, (i, spare) = np.float32(random.uniform(0.5, 1.5, SHAPE)), random.integers(0, 16, (2, *SHAPE), np.int32)
    return x, i, spare, np.uint8(random.permutation(256).reshape(SHAPE)), x + 1j * x.T


def outcome(kernel, probes):
    """What each probe gives, and the memory after them all."""
    x, i, spare, *others = arguments()
    return kernel(x, i, spare, *others, probes=probes), spare


def variant_of(*probes):
    return batch.on("interpreter")._prepare(arguments(), {"probes": probes})[0]


def verdicts(probes, backends=BACKENDS):
    """For each back end that needs no GPU, whether each probe is right. A refusal is raised, not recorded."""
    expected, memory = outcome(batch.on("interpreter"), probes)
    found = {}
    for backend, options in backends.items():
        results, spare = outcome(batch.on(backend, **options), probes)
        close = np.isclose(results, expected, rtol=2e-5, atol=1e-5, equal_nan=True)
        found[backend] = close.all(axis=(1, 2)) & (spare == memory).all()
    return found


@pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")
@pytest.mark.parametrize("title", GROUPS)
@pytest.mark.sampled(4)
def test_a_group_works_everywhere(title):
    probes = GROUPS[title]
    found = verdicts(tuple(probes.values()))
    assert [(backend, name) for backend in found for name, right in zip(probes, found[backend]) if not right] == []


def test_every_function_and_dtype_has_a_probe():
    """Or else it is among those that `tests/library` compares with NumPy on every back end."""
    in_kernels = {name for name in tk.__all__ if not isinstance(getattr(tk, name), type | float | ModuleType | None)}
    assert in_kernels - {*PROBES, *CALLS, *QUESTIONS} == {"kernel"}


def parsed_ops():
    """All that the first stage allows, but for those that only passes make."""
    made_by_passes = "fma listed_mask all_gather exchange sort look_back alloc_shared across_threads"
    first_stage = {name for name, definition in OPS.items() if Stage.ARRAY in definition.stages}
    return first_stage - {*made_by_passes.split(), "dense_view", "outer_gather", *COUNTER_OPS}


def test_every_op_of_a_parsed_program_has_a_probe_and_can_be_exported():
    """Storing the probes finds any attribute that the format lacks."""
    probed = set()
    for probes in GROUPS.values():
        variant = variant_of(*probes.values())
        assert to_text(Loaded(to_stored(variant)).stored.function) == to_text(variant.function)
        probed |= {op.name for block in (variant.function.checks, variant.function.body) for op in block.walk()}
    assert probed == parsed_ops() <= serialization.OPS


def test_a_hole_is_noticed(monkeypatch):
    def miscompile(grid):
        for op in grid.walk():
            if op.name == "const" and op["value"] == 9:
                op.attributes["value"] = 1.0

    monkeypatch.setattr("tkdsl.backends.interpreter.backend.AFTER_TILING", [miscompile])
    found = verdicts((lambda x, i, memory: x * 9, PROBES["floor"]), {"interpreter": {"stage": "tile"}})
    assert found["interpreter"].tolist() == [False, True]
