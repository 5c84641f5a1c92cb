"""Runaway programs are refused, and large ones cost work in proportion to their size."""

import itertools
import runpy
import sys

import numpy as np
import pytest
from frontend.kit import assert_same, counting, refusal, run

import tkdsl as tk
from tkdsl.language import limits


@pytest.fixture
def generated(tmp_path):
    paths = (tmp_path / f"kernel{i}.py" for i in itertools.count())

    def load(*lines):
        path = next(paths)
        path.write_text("import tkdsl as tk\ndef kernel(x, n):\n" + "".join(f"    {line}\n" for line in lines))
        return runpy.run_path(path)["kernel"]

    return load


def spin():
    while True:
        pass


def ping(n):
    return pong(n + 1)


def pong(n):
    return ping(n + 1)


def fork(x, depth):
    return fork(x, depth - 1) + fork(x, depth - 1) if depth else x


def counts_for_ever(x):
    i = 0
    while i >= 0:
        i += 1


def adds_for_ever(x):
    while True:
        x = x + 1


RUNAWAYS = [
    (adds_for_ever, "never ends"),
    (counts_for_ever, "unrolls more than 4096 times"),
    (lambda x: x + (lambda: spin())(), "unrolls more than 4096 times"),
    (lambda x: x + ping(0), "nest more than 32 deep"),
    (lambda x: fork(x, 30), "more than 1,000 operations"),
    (lambda x: [0 for _ in range(1000) for _ in range(1000)], "more than 25,000 expressions"),
    (lambda x: [x for _ in itertools.count()], "more than 25,000 items"),
    (lambda x: x[(None,) * 16], "17 axes"),
    (lambda x: range(10**9)[len(x)], "1024 entries"),
]


@pytest.mark.parametrize("kernel, problem", RUNAWAYS, ids=[problem for _, problem in RUNAWAYS])
@pytest.mark.sampled(4)
def test_a_runaway_program_is_refused_at_its_line(monkeypatch, kernel, problem):
    for name, lower in {"MOST_OPS": 1000, "MOST_STEPS": 25_000, "MOST_PYTHON_LINES": 10_000}.items():
        monkeypatch.setattr(limits, name, lower)
    error = refusal(kernel, counting(3))
    assert problem in error.message and error.location.innermost.file == __file__ and error.hint


def test_a_long_helper_on_constants_runs_as_python():
    def total(n):
        i = found = 0
        while i < n:
            i, found = i + 1, found + i
        return found

    assert run(lambda: total(5000)) == sum(range(5000))


def test_an_argument_of_too_high_a_rank_is_named():
    assert "`x` has 17 axes" in refusal(lambda x: x, np.ones((1,) * 17)).message


def test_too_much_source_or_nesting_is_refused(generated):
    assert "characters of source" in refusal(generated("#" * limits.LONGEST_SOURCE, "return x"), 1, 1).message
    assert "nests too deeply" in refusal(generated("return x" + " + 1" * 700), 1, 1).message


def calls_made(function, *args):
    """A measure of work that does not depend on the machine."""
    counter = itertools.count()
    sys.setprofile(lambda *_: next(counter))
    try:
        run(function, *args)
    finally:
        sys.setprofile(None)
    return next(counter)


@pytest.mark.parametrize(
    "statement",
    [
        "v{next} = tk.softmax(v{this}) * 1.5",
        "v{next} = v{this} + 1 if n > {this} else v{this}",
        "v{next} = v{this}\n    for _ in range(n): v{next} = v{next}[::-1]",
        "v{next} = v{this}\n    for t in tk.grid(tk.tiles(len(x))): x[t] += v{this}[t]",
    ],
    ids=["arithmetic", "branches", "loops", "grids"],
)
@pytest.mark.sampled(2)
def test_work_grows_linearly_with_length(generated, statement):
    def work(count):
        lines = (statement.format(this=i, next=i + 1) for i in range(count))
        return calls_made(generated("v0 = x + 0", *lines, f"return v{count}"), counting(3), 1)

    assert work(60) < 12 * work(6)


@pytest.mark.parametrize("statement", ["pass", "if x[0] > 3: break", "if x[0] > 3: return x[1]"])
def test_work_does_not_double_with_each_nested_loop(generated, statement):
    def work(depth):
        loops = ["    " * i + line for i in range(depth) for line in (f"for i{i} in range(n):", f"    {statement}")]
        return calls_made(generated("t = 0.0", *loops, "    " * depth + "t += x[0]", "return t"), counting(3), 1)

    assert work(12) < 6 * work(6)


GUARDS = {
    "nested": ["if n > {i}:", "    if x[0] > {i}: {leave}"],
    "on both sides": ["if n > {i}:", "    if n == 20: {leave}", "elif x[1] > n: {leave}", "else: y = y * 2"],
    "in a loop's else": ["for _ in range(n):", "    if x[2] > {i}: break", "else:", "    if n == {i}: {leave}"],
    "from a loop": ["if n > {i}:", "    for j in range(n):", "        if x[1] == j + {i}: return y"],
}


@pytest.mark.parametrize("leave", ["return y + {i}", "break", "continue"])
@pytest.mark.parametrize("guard", GUARDS.values(), ids=GUARDS)
@pytest.mark.sampled(5)
def test_ops_grow_linearly_with_early_exits(generated, monkeypatch, guard, leave):
    made = []
    monkeypatch.setattr("tkdsl.frontend.kernel.verify", lambda function, _: made.append(function))

    def ops(count):
        body = [line.replace("{leave}", leave).format(i=i) for i in range(count) for line in (*guard, "y = y + 1")]
        body = body if leave.startswith("return") else ["for _ in range(n):", *(f"    {line}" for line in body)]
        function = generated("y = x + 0", *body, "return y")
        kernel = tk.kernel(function).on("interpreter")
        for n in (0, 1, 5, 20):
            assert_same(kernel(counting(3), n), function(counting(3), n))
        return len(list(made[-1].body.walk()))

    few, more, most = map(ops, (3, 6, 9))
    assert most - more == more - few


def test_any_exception_from_the_users_constants_is_located():
    class Refuses:
        def __init__(self):
            raise StopAsyncIteration("no")

    assert "StopAsyncIteration: no" in refusal(lambda: tk.zeros(Refuses())).message
