"""The stored format of a kernel holds every program, and what version 1 wrote still runs."""

import gzip
import json
import operator
from pathlib import Path

import numpy as np
import pytest
from examples.cases import CASES
from export import version_1
from fusion.tools import as_tuple, kernel_from, normal
from gradients.loop_programs import PROGRAMS
from gradients.test_rules import PICKS, W, X, Y
from hypothesis import Phase, given, settings
from library import calls
from support import thorough

import tkdsl as tk
from tests.random.generator import Program
from tkdsl.ir import serialization
from tkdsl.ir.text import to_text
from tkdsl.runtime.arguments import describe
from tkdsl.runtime.backends import find_backend
from tkdsl.runtime.derived import Derivative
from tkdsl.runtime.loaded import Loaded, to_stored

ROWS = np.int32([2, 0, 2])
ARGUMENTS = {
    "elementwise": (normal(3), ROWS, 0.25, False),
    "arrays": (normal(4, 8), ROWS, normal(2) + np.complex64(2j)),
    "loops": (normal(4, 8), ROWS, np.uint8([0x7F, 0x81])),
}


def saved(name):
    return json.loads(gzip.decompress(Path(__file__).with_name("version_1.json.gz").read_bytes()))[name]


def run(text, *args, backend="interpreter"):
    return Loaded(text)._bound_to(find_backend(backend))._call(args, {})


@pytest.mark.parametrize("backend", ["interpreter", thorough("cpu")])
@pytest.mark.parametrize("name", ARGUMENTS)
def test_version_1_runs(name, backend):
    expected = getattr(version_1, name).on(backend)(*ARGUMENTS[name])
    for found, wanted in zip(run(saved(name), *ARGUMENTS[name], backend=backend), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6, strict=True)


def test_the_saved_programs_use_every_op():
    functions = [serialization.loads(saved(name)).function for name in ARGUMENTS]
    used = {op.name for function in functions for block in (function.checks, function.body) for op in block.walk()}
    assert serialization.OPS - used <= {"with_gradient", "fma"}  # Only long library functions have these.


def changed(**fields):
    return json.dumps(json.loads(saved("arrays")) | fields)


@pytest.mark.parametrize(
    "text, message",
    [
        (lambda: changed(version=2, body=None), r"(?s)version 2 of the format.*upgrade"),
        (
            lambda: saved("arrays").replace('"topk"', '"median"'),
            r"(?s)`median`, which is from a later release.*upgrade",
        ),
        (lambda: saved("arrays").replace('"largest"', '"stable"'), "`stable`, which is from a later release"),
        (lambda: saved("arrays").replace('"int32"', '"int3"'), "unknown dtype int3"),
        (lambda: saved("arrays")[:-20], "damaged"),
        (lambda: changed(format="other"), "damaged"),
        (lambda: changed(body=json.loads(saved("arrays"))["body"][1:]), "damaged"),
    ],
)
def test_what_cannot_be_read_is_refused(text, message):
    with pytest.raises(tk.ArgumentError, match=message):
        Loaded(text())


def test_a_call_has_to_keep_the_assumptions_and_errors_keep_their_lines():
    x, rows, z = ARGUMENTS["arrays"]
    with pytest.raises(tk.ArgumentError, match=r"exported for distinct arguments \(x: float32 of rank 2"):
        run(saved("arrays"), x.astype(np.float64), rows, z)
    with pytest.raises(tk.ArgumentError, match=r"exported for calls in which .*x\.shape"):
        run(saved("arrays"), x[:, :2], rows, z)
    with pytest.raises(tk.BoundsError, match=r"(?s)index 9 is outside.*version_1.py.*x\[n\]"):
        run(saved("arrays"), x, rows + 7, z)


def assert_stored_whole(program, args, constants=None):
    """Compiling the loaded program starts from the same IR as compiling the kernel does."""
    args, constants = program._bind(args, constants or {})
    variant, _ = program._preview([describe(x, "") for x in args], constants)
    loaded = Loaded(to_stored(variant))
    assert to_text(loaded.stored.function) == to_text(variant.function)
    ours, theirs = ([op.location for op in x.function.body.walk()] for x in (loaded.stored, variant))
    assert ours == theirs
    loaded._preview([describe(args[i], "") for i in variant.sources], {})  # which checks the guards
    return variant


@pytest.mark.sampled(4)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_examples(case):
    if any(isinstance(x, list) for x in case.arguments()):
        pytest.skip("lists are stored member by member")
    assert_stored_whole(case.kernel, case.arguments(), case.constants)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", calls.CALLS)
def test_library_functions(name):
    function = operator.attrgetter(name)(tk)

    @settings(max_examples=2, phases=[Phase.generate])
    @given(calls.CALLS[name])
    def stored(call):
        arrays, constants = calls.slotted(function, call)
        assert_stored_whole(calls.caller, arrays, constants)

    stored()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_gradients(program):
    kernel, args = tk.kernel(program).on("interpreter"), [X, Y, W, PICKS]
    derivative = Derivative(kernel, assert_stored_whole(kernel, args), [0, 1, 2], None)
    assert_stored_whole(derivative.forwards, args)
    outputs = as_tuple(derivative.forwards._call(args, {}))
    cotangents = [x for x in outputs[: derivative.results] if x.dtype.kind == "f"]
    assert_stored_whole(derivative.backwards, [*args, *outputs, *cotangents])


@pytest.mark.parametrize("seeds", [range(5), thorough(range(5, 100))], ids=str)
def test_random_programs(seeds):
    for case in (Program(seed).case() for seed in seeds):
        assert_stored_whole(kernel_from(case.source), [spec.make(name) for name, spec in case.inputs.items()])
