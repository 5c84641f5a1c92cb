"""Constants and helpers: they are inlined, and a change is seen on the next call."""

import dataclasses
import functools
import math
import types

import numpy as np
import pytest
from frontend.kit import agrees_with_python, assert_same, counting, run

import tkdsl as tk
from tkdsl.frontend.calls import Parser

SCALE = 2
ONE = np.ones((), np.float32)


def interpreted(function):
    return tk.kernel(function).on("interpreter")


def scaled(x):
    return x * SCALE


@pytest.fixture
def parses(monkeypatch):
    """A list that grows at each parse of a kernel."""
    seen, start = [], Parser.__init__
    monkeypatch.setattr(Parser, "__init__", lambda *args: seen.append(1) or start(*args))
    return seen


def test_a_changed_global_or_helper_is_seen(monkeypatch):
    kernel = interpreted(lambda x: scaled(x))
    assert kernel(ONE) == 2
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert kernel(ONE) == 3
    monkeypatch.setattr(scaled, "__code__", (lambda x: x - SCALE).__code__)
    assert kernel(ONE) == -2
    monkeypatch.setitem(globals(), "scaled", lambda x: x + 10)
    assert kernel(ONE) == 11


def test_a_changed_closure_variable_is_seen_and_an_old_value_reuses_its_variant(parses):
    factor = 2
    kernel = interpreted(lambda x: x * factor)
    for factor in (2, 3, 2, 3):
        assert kernel(ONE) == factor
    assert len(parses) == 2


def test_changes_inside_objects_are_seen():
    class Settings:
        a = b = c = 1

        def __getitem__(self, name):
            return getattr(self, name)

    settings, options, table = Settings(), {"k": [1]}, np.ones(2, np.float32)
    kernel = interpreted(lambda x, name=None: x * settings.a * settings["b"] * options["k"][0] * table[1])
    assert kernel(ONE) == 1
    settings.a = 2
    assert kernel(ONE) == 2
    settings.b = 3
    assert kernel(ONE) == 6
    options["k"][0] = 5
    assert kernel(ONE) == 30
    table[1] = 7
    assert kernel(ONE) == 210


def test_constants_that_python_calls_equal_compile_apart():
    kernel = interpreted(lambda x, *, c: x * c)
    assert [kernel(np.ones((), bool), c=c).dtype.name for c in (1, 1.0, True)] == ["int64", "float32", "bool"]
    zeros = (0.0, -0.0, np.float32(0), np.float32(-0.0))
    assert [np.signbit(kernel(ONE, c=c)) for c in zeros] == [False, True, False, True]


def test_neither_new_sizes_nor_equal_constants_parse_again(parses):
    kernel = interpreted(lambda x, n, *, f, fill: f(x) + fill)
    for n in range(2, 30):
        kernel(counting(n), n, f=lambda x: x + 1, fill=float("nan"))
    assert len(parses) == 1


def test_a_helper_on_constants_may_use_all_of_python(monkeypatch):
    def triangle(n):
        total = 0
        for i in range(n + 1):
            total += i
        return total

    def guarded(text):
        try:
            return int(text) * SCALE
        except ValueError:
            return 0

    def first_tile(x):
        for t in tk.grid(tk.tiles(len(x), size=triangle(2))):
            x[t] = t.size + guarded("5") + guarded("five")

    kernel, x = interpreted(first_tile), np.zeros(4)
    kernel(x)
    assert x.tolist() == [13, 13, 13, 11]
    monkeypatch.setitem(globals(), "SCALE", 4)
    kernel(x)
    assert x.tolist() == [23, 23, 23, 21]


def test_every_kind_of_callable_is_inlined():
    @dataclasses.dataclass
    class Affine:
        gain: float

        def __call__(self, x):
            return self.apply(x) + 1

        def apply(self, x):
            return x * self.gain

    def twice(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return 2 * function(*args, **kwargs)

        return wrapper

    @twice
    def shift(x, /, by=1, *more, sign=1):
        return x + sign * (by + sum(more))

    def everything(x):
        from math import log

        half_life = log(2)

        def local(y, k=half_life):
            return y * k + x

        steps = [Affine(3), shift, functools.partial(shift, sign=-1), local, lambda y: shift(y, 1, 2, 3), np.float32]
        first = sorted((1, 3, 2), key=lambda n: -n)[0]
        return functools.reduce(lambda y, step: step(y), steps, x) * first * math.pi

    agrees_with_python(everything, counting(3))


def test_a_kernel_inlines_another():
    inner = tk.kernel(lambda x, *, by: x + by)
    assert_same(run(lambda x: inner(inner(x, by=1), by=2), counting(2)), counting(2) + 3)


def test_a_configuration_object_may_be_a_keyword_constant():
    kernel = interpreted(lambda x, *, config: x.astype(config.dtype) * config.gain)
    config = types.SimpleNamespace(dtype=np.float16, gain=2)
    assert_same(kernel(ONE, config=config), np.array(2, np.float16))
    config.dtype = tk.int8
    assert_same(kernel(ONE, config=config), np.array(2, np.int8))
