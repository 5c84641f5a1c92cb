"""No constant goes stale: each call of a kernel sees its present value, or the kernel is refused."""

import collections
import dataclasses
import fractions
import functools
import gc
import itertools
import math
import os
import random
import sys
import time
import types
import warnings
import weakref

import numpy as np
import pytest
from frontend.kit import refusal, underlined
from support import require

import tkdsl as tk

ONE = np.ones(1, np.float32)
SCALE = 2.0


@dataclasses.dataclass
class Settings:
    scale: float

    @property
    def again(self):
        return Settings(self.scale)

    def apply(self, x):
        return x * self.scale


class FromGlobal:
    def __init__(self):
        self.scale = SCALE


class Options(dict):
    scale = 2.0


def yielded():
    yield SCALE


def guarded():
    try:
        return Settings(SCALE)
    except ValueError:
        return None


@pytest.fixture
def state(monkeypatch, tmp_path):
    """Many places that hold 2, and a function that sets them all."""
    torch = require("torch")
    found = types.SimpleNamespace(
        tensor=torch.zeros(2), history=collections.deque([0]), settings=Settings(0), listed=[0]
    )
    found.options, found.chain, found.file = Options(), collections.ChainMap(), tmp_path / "scale"
    found.raw, found.values = bytearray(1), found.chain.maps[0].values()

    def change(scale):
        found.tensor.fill_(scale)
        found.history[0] = found.settings.scale = found.options.scale = found.chain["scale"] = found.listed[0] = scale
        found.raw[0] = int(scale)
        found.file.write_text(str(scale))
        monkeypatch.setenv("SCALE", str(scale))
        monkeypatch.setitem(globals(), "SCALE", scale)
        monkeypatch.setitem(sys.modules, "knobs", sys.modules.get("knobs") or types.ModuleType("knobs"))
        sys.modules["knobs"].scale = scale

    found.change = change
    change(2.0)
    return found


def imported(x, s):
    from knobs import scale

    return x * scale


def looped(x, s):
    for scale in s.history:
        x = x * scale
    return x


READS = {
    "item": lambda x, s: x * s.tensor[0].item(),
    "tensor arithmetic": lambda x, s: x * float((s.tensor * 2).mean() / 2),
    "tensor as a condition": lambda x, s: x * (3 if s.tensor[0] > 2 else 2),
    "tolist": lambda x, s: x * s.tensor.tolist()[1],
    "numpy": lambda x, s: x * s.tensor.data.numpy()[0],
    "environment": lambda x, s: x * float(os.environ.get("SCALE")),
    "getenv": lambda x, s: x * float(os.getenv("SCALE").strip()),
    "file": lambda x, s: x * float(s.file.read_text()),
    "replace": lambda x, s: x * dataclasses.replace(s.settings).scale,
    "method of a copy": lambda x, s: dataclasses.replace(s.settings).apply(x),
    "asdict": lambda x, s: x * dataclasses.asdict(s.settings)["scale"],
    "vars": lambda x, s: x * vars(s.settings)["scale"],
    "property": lambda x, s: x * s.settings.again.again.scale,
    "constructor": lambda x, s: x * FromGlobal().scale,
    "helper": lambda x, s: x * guarded().scale,
    "generator": lambda x, s: x * sum(yielded()),
    "loop": looped,
    "membership": lambda x, s: x * (3 if 3 in s.history else 2),
    "equality": lambda x, s: x * (3 if Settings(3) in [s.settings] else 2),
    "key": lambda x, s: x * max(s.history, key=lambda n: -n),
    "itertools": lambda x, s: x * next(itertools.chain(s.history)),
    "format": lambda x, s: x * float(f"{s.tensor[0]:.1f}"),
    "subclass": lambda x, s: x * s.options.scale,
    "mapping": lambda x, s: x * Settings(**s.chain).scale,
    "view": lambda x, s: x * sum(s.values),
    "bytearray": lambda x, s: x * max(s.raw),
    "import": imported,
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.sampled(14)
def test_a_changed_constant_is_seen(state, read):
    kernel = tk.kernel(READS[read]).on("interpreter")
    bound = tk.kernel(lambda x: kernel(x, state)).on("interpreter")
    with warnings.catch_warnings(action="error"):
        for scale in [2.0] * 20 + [3.0, 2.0]:
            state.change(scale)
            assert bound(ONE) == scale


def test_the_quick_path_sees_changes_too(state):
    scaled = functools.partial(lambda x, factors: x * factors[0], factors=state.listed)
    kernels = [
        tk.kernel(lambda x: x * state.tensor.max().item()),
        tk.kernel(lambda x, *, factors=state.listed: x * factors[0]),
        tk.kernel(lambda x: scaled(x)),
    ]
    for scale in (2.0, 2.0, 3.0, 2.0):
        state.change(scale)
        state.tensor = state.tensor.clone()
        assert [kernel(ONE)[0] for kernel in kernels] == [scale] * 3


def tossed():
    with warnings.catch_warnings():
        return random.random() < 0.5


COUNTER, GENERATOR = itertools.count(), np.random.default_rng(0)


@pytest.mark.parametrize(
    "program, call",
    [
        (lambda x: tk.rand(random.randrange(2**31), tk.arange(len(x))), "random.randrange(2**31)"),
        (lambda x: x * random.choice([0, 1]), "random.choice([0, 1])"),
        (lambda x: x * np.random.rand(), "np.random.rand()"),
        (lambda x: x * GENERATOR.integers(2), "GENERATOR.integers(2)"),
        (lambda x: x * tossed(), "tossed()"),
        (lambda x: x * next(COUNTER), "next(COUNTER)"),
        (lambda x: x * time.perf_counter_ns(), "time.perf_counter_ns()"),
    ],
)
def test_what_is_new_each_time_is_refused(program, call):
    error = refusal(program, ONE)
    assert underlined(error) == call and "as an argument" in error.hint


def test_a_seeded_generator_is_a_constant():
    def signs(x):
        generator = np.random.default_rng(7)
        for _ in range(3):
            x = x * 2 + generator.integers(100)
        return x

    kernel = tk.kernel(signs).on("interpreter")
    assert kernel(ONE) == kernel(ONE) == signs(ONE)


def test_pure_calls_are_not_repeated():
    def program(x):
        pairs = itertools.product(range(2), sorted({"a": 1}.values()))
        floor = np.finfo(np.float32).min * float(fractions.Fraction(1, 2) * 2)
        return tk.maximum(x * math.log(2) + sum(a * b for a, b in pairs) + np.sqrt(7 // 2), floor)

    kernel, called = tk.kernel(program), []
    kernel(ONE)
    sys.setprofile(lambda frame, event, function: event == "c_call" and called.append(function))
    try:
        kernel(ONE)
    finally:
        sys.setprofile(None)
    assert not {math.log, sorted, sum} & set(called)


class Knob:
    def __init__(self, scale):
        self.scale = scale


@pytest.mark.parametrize("passed", [False, True], ids=["closure", "keyword"])
@pytest.mark.sampled(1)
def test_a_constant_that_keeps_changing_draws_one_warning_and_is_not_hoarded(passed):
    kernel = tk.kernel(lambda x, *, given=None: x * (given or knob).scale).on("interpreter")
    alive = weakref.WeakSet()
    with pytest.warns(tk.PerformanceWarning, match="keeps changing") as heard:
        for i in range(100):
            alive.add(knob := Knob(i))
            assert kernel(ONE, given=knob if passed else None) == i
    gc.collect()
    assert len(heard) == 1 and len(alive) < 40


@pytest.mark.parametrize("make", [Knob, Settings])
def test_values_that_recur_stay_compiled(make):
    kernel, layers = tk.kernel(lambda x, *, layer: x * layer.scale).on("interpreter"), list(map(make, range(48)))
    with pytest.warns(tk.PerformanceWarning, match="`layer`"):
        for layer in layers * 4:
            assert kernel(ONE, layer=layer) == layer.scale
    assert len(kernel._variants) == 48


@pytest.mark.parametrize("backend", ["aot_eager", "tkdsl"])
def test_a_compiled_training_step_sees_changes(state, backend):
    torch = require("torch")
    derived, supplied = tk.kernel(lambda x: x * (SCALE + state.tensor[0].item()) / 2), tk.kernel(lambda x: x + 0)
    supplied.backward(lambda grads, outputs, x: grads * state.settings.scale)
    torch.compiler.reset()
    for kernel in (derived, supplied):
        step = torch.compile(lambda x, kernel=kernel: kernel(x) + 0, backend=backend, fullgraph=True)
        for scale in (2.0, 3.0, 2.0):
            state.change(scale)
            step(x := torch.ones(1, requires_grad=True)).backward()
            assert x.grad == scale


@pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")
def test_compiled_inference_traces_again_only_for_new_shapes():
    torch = require("torch")
    kernel = tk.kernel(lambda x: x[:length] * scale).on("interpreter")
    torch.compiler.reset()
    step = torch.compile(lambda x: (y := kernel(x)) / len(y), backend="aot_eager", fullgraph=True)
    for length, scale in itertools.product((2, 4), range(12)):
        assert step(torch.ones(8)).tolist() == [scale / length] * length


def test_the_keywords_of_a_partial():
    scale = functools.partial(lambda x, by=2.0: x * by)
    kernel = tk.kernel(lambda x: scale(x))
    assert kernel(ONE) == 2
    for by in (7.0, 3.0):
        scale.keywords["by"] = by
        assert kernel(ONE) == by


@pytest.mark.parametrize("is_helper", [True, False])
def test_the_defaults_of_a_function(is_helper):
    def affine(x, scale=2.0, *, shift=0.0):
        return x * scale + shift

    kernel = tk.kernel((lambda x: affine(x)) if is_helper else affine)
    assert kernel(ONE) == 2
    affine.__defaults__ = (3.0,)
    assert kernel(ONE) == 3
    affine.__kwdefaults__["shift"] = 10.0
    assert kernel(ONE) == 13
    affine.__kwdefaults__ = {"shift": 20.0}
    assert kernel(ONE) == 23
