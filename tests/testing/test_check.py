"""`tk.testing.check` catches what is wrong, passes what is right, and says how to see a failure again."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import require
from testing import right_kernels, wrong_kernels
from testing.right_kernels import RIGHT
from testing.wrong_kernels import WRONG

import tkdsl as tk
from tkdsl.backends.cpu.backend import Cpu
from tkdsl.runtime.signature import has_lists
from tkdsl.testing import checking, strategies

EXAMPLES = sorted(path.stem for path in (Path(__file__).parents[2] / "examples").glob("*.py"))
NEVER_LATE = 1e4  # seconds, so that a count ends each search, and the clock does not


def check(kernel, reference=None, signature=None, **options):
    return tk.testing.check(
        kernel, reference, signature, **{"backends": "interpreter", "seconds": NEVER_LATE} | options
    )


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(checking, "SHRINKING_SECONDS", NEVER_LATE)
    monkeypatch.setattr(strategies, "USUAL_BUDGET", 6e5)


@pytest.fixture
def few(patient, monkeypatch):
    """Small examples, and three of each kind."""
    monkeypatch.setattr(checking, "EXAMPLES", 3)
    monkeypatch.setattr(checking, "ORDINARY_ROUNDS", 1)
    monkeypatch.setattr(strategies, "USUAL_BUDGET", 2e5)


@pytest.fixture
def one_round(few, monkeypatch):
    monkeypatch.setattr(checking, "VALUES", ["ties"])
    monkeypatch.setattr(checking, "EXAMPLES", 6)


@pytest.mark.parametrize("name", WRONG)
@pytest.mark.sampled(8)
def test_a_mistake_is_caught_and_its_line_reproduces_it(name, monkeypatch):
    monkeypatch.setattr(checking, "SHRINKING_SECONDS", 0)
    kernel, reference, words = WRONG[name]
    with pytest.raises(AssertionError) as caught:
        check(kernel, reference)
    assert [word for word in words if word not in str(caught.value)] == []
    with pytest.raises(AssertionError) as again:
        eval(str(caught.value).splitlines()[-1], vars(wrong_kernels) | {"reference": reference})
    assert str(again.value) == str(caught.value)


def test_a_failure_is_shrunk_and_names_its_worst_element():
    with pytest.raises(tk.testing.CheckFailure, match=r"worst element: result\[0\] is \S+, and should be") as caught:
        check(wrong_kernels.mean_of_tile_means)
    assert caught.value.arguments["x"].shape == (1, 3)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)  # as on its way out of a worker process


@pytest.mark.parametrize("name", RIGHT)
@pytest.mark.sampled(6)
def test_a_right_kernel_passes_with_most_elements_judged(name, few):
    summary = check(*RIGHT[name])
    assert summary.passed["interpreter"] > 15 and not summary.notes
    assert summary.judged > (0.3 if name != "newton" else 0)  # how often its loop runs hangs on rounding


@pytest.mark.thorough
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_kernel_passes_everywhere(name):
    assert tk.testing.check(*RIGHT[name]).passed["cpu"]


@pytest.mark.thorough
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_pass_everywhere(name):
    module = require(name)
    if isinstance(kernel := getattr(module, name, None), tk.Kernel) and not has_lists(kernel.example):
        assert tk.testing.check(kernel, getattr(module, "reference", None)).passed["cpu"]


@pytest.mark.parametrize("backend", ["cpu", "sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiled_code_passes_under_other_schedules_and_strides(backend, few):
    require("cupy")
    assert check(*RIGHT["step_in_place"], backends=[backend]).passed[backend] >= 1


def spoil_result(call, results, runs):
    results[0].numpy()[..., -1] *= 1.001


def spoil_later_runs(call, results, runs):
    results[0].numpy().view(np.uint32)[...] ^= runs % 2


def spoil_input(call, results, runs):
    call.arguments[0].numpy()[...] = 7


def spoil_neighbour(call, results, runs):
    call.arguments[0].owner.base[0] = 0


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (spoil_result, "result differs"),
        (spoil_later_runs, "a second run gives another result"),
        (spoil_input, "`x` was changed"),
        (spoil_neighbour, "1 bytes outside `x`"),
    ],
)
def test_a_fault_of_a_back_end_is_caught_and_called_ours(spoil, complaint, monkeypatch):
    build, runs = Cpu.build, []

    def spoiled_build(*args):
        executable = build(*args)

        def run(call):
            runs.append(results := executable(call))
            spoil(call, results, len(runs))
            return results

        return run

    monkeypatch.setattr(Cpu, "build", spoiled_build)
    with pytest.raises(AssertionError, match=f"(?s)fails on cpu: {complaint}.*a fault in tkdsl"):
        check(tk.kernel(lambda x: 0.3 * x), None, "f32[N]", backends="cpu", case='{"sizes": {"N": 5}}')


@tk.kernel(example="f32[V, 4], i32[N]")
def lookup(table, ids, *, scale=1):
    return table[ids] * scale


@pytest.mark.parametrize(
    "supplied",
    [
        {"ids": lambda V: st.integers(0, V - 1)},
        {"ids": lambda sizes: hnp.arrays(np.int32, sizes["N"], elements=st.integers(0, sizes.V - 1))},
        {"ids": lambda table, shape, rng: rng.integers(len(table), size=shape)},
        {"ids": lambda shape, V: tk.testing.indices(shape, V), "table": "positive"},
        {"ids": hnp.arrays(np.int32, st.integers(1, 9), elements=st.integers(0, 2)), "V": st.integers(3, 5)},
        {"ids": st.integers(0, 2), "V": 3},
        {"ids": np.array([0, 0])},
    ],
)
def test_strategies_come_in_many_forms(supplied, one_round):
    summary = check(lookup, lambda table, ids, scale: table[ids] * scale, strategies=supplied, constants={"scale": 3})
    assert summary.passed["interpreter"] > 2 and not summary.refused


def test_a_supplied_index_is_not_excused_and_is_shrunk_and_reproduced():
    with pytest.raises(AssertionError, match="outside axis 0") as caught:
        check(lookup, strategies={"ids": lambda V: st.integers(0, V)}, constants={"scale": 2})
    assert caught.value.arguments["ids"].tolist() == [1]
    with pytest.raises(AssertionError, match="outside axis 0"):
        eval(caught.value.command)


def test_the_reference_sees_float64_and_sizes_and_values_are_hard(few):
    seen = []
    check(tk.kernel(lambda x, n: x), lambda x, n: seen.append((x, n)) or x, "bf16[N], u8[2]")
    assert {(x.dtype.name, n.dtype.name) for x, n in seen} == {("float64", "uint8")}
    assert min(len(x) for x, _ in seen) == 1 and max(len(x) for x, _ in seen) > 256
    assert any(np.isinf(x).any() for x, _ in seen) and any(x.min() > 900 for x, _ in seen)


def test_empty_arrays_are_drawn_only_on_request(one_round):
    first = tk.kernel(lambda x: x - x[0], example="f32[N]")
    check(first)
    with pytest.raises(AssertionError, match="N=0"):
        check(first, empty=True)
    assert check(tk.kernel(lambda x: x.max()), None, "f32[N]", empty=True).passed["interpreter"]


def test_a_check_that_sees_little_says_so(one_round):
    with pytest.warns(UserWarning, match="all NaN"):
        check(tk.kernel(lambda x: x * tk.nan), None, "f32[N]")
    with pytest.warns(UserWarning, match="the reference raised on"):
        check(tk.kernel(lambda x: x), lambda x: x.reshape(-1, 2).ravel(), "f32[N]")
    with pytest.raises(ZeroDivisionError):
        check(tk.kernel(lambda x: x), lambda x: 1 / 0, "f32[N]")


def impossible(x):
    assert len(x) % 4 == 1 and len(x) % 2 == 0


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"kernel": tk.kernel(lambda x: x)}, "needs a signature"),
        ({"kernel": impossible, "signature": "f32[N]"}, "no example suits"),
        ({"reference": "f32[N]"}, "must be a function"),
        ({"reference": lambda *_: (1, 2)}, "returns 2 arrays"),
        ({"backends": ["gpu"]}, "no back end named"),
        ({"constants": {"scales": 2}}, "scales"),
        ({"strategies": {"idx": st.integers()}}, "the signature has table, ids, V, N"),
        ({"strategies": {"ids": st.text()}}, "not numbers"),
        ({"strategies": {"ids": lambda K, L: 0}}, "asks for `K`"),
        ({"strategies": {"ids": lambda N: np.zeros(N + 1)}}, "gave shape"),
        ({"case": "{}"}, "another signature"),
        ({"case": "garbled"}, "not a case"),
        ({"seconds": -1}, "time budget"),
    ],
)
def test_a_misuse_is_explained(arguments, complaint, one_round):
    with pytest.raises(tk.ArgumentError, match=complaint):
        check(**{"kernel": lookup} | arguments)


@given(tk.testing.arguments(right_kernels.centre_segments))
def test_exported_arguments_suit_the_kernel(arguments):
    x, offsets = arguments
    assert (offsets[0], offsets[-1]) == (0, len(x)) and (np.diff(offsets) >= 0).all()


@given(
    tk.testing.arrays("bf16", (2, tk.testing.sizes(3, 40)), values=["ties"], layouts=["misaligned"]),
    tk.testing.indices(5, 5, unique=True),
    tk.testing.offsets(4, 9, tk.int32),
)
def test_exported_arrays_are_as_asked(x, order, offsets):
    assert x.dtype.name == "bfloat16" and 3 <= x.shape[1] <= 40 and x.ctypes.data % 16 and set(x.flat) <= {-1, 0, 1}
    assert sorted(order) == [0, 1, 2, 3, 4] and (offsets.dtype, offsets[-1]) == (np.int32, 9)


def test_it_is_imported_only_when_it_is_used():
    script = "import sys, tkdsl as tk; assert 'hypothesis' not in sys.modules; tk.testing.check"
    subprocess.run([sys.executable, "-c", script], check=True)
