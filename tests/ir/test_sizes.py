"""Symbolic sizes mean what Python's integers do, and whatever is proved of them is true."""

import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tkdsl.ir import sizes
from tkdsl.ir.builder import new_axis
from tkdsl.ir.core import Range
from tkdsl.ir.sizes import Symbol, at_most, bounds, divisor, evaluate, spell, substitute

N, K, FREE = Symbol("N", 0, 40), Symbol("K", 1, 6), Symbol("free")
TILE = new_axis(Range(0, N.size, 4, tiled=True), "t")
SYMBOLS = [N, K, FREE, TILE.position, TILE.tile_size]

OPERATIONS = [  # symbolic, and on integers
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (sizes.floor_divide, lambda a, b: a // b if b else 0),
    (sizes.remainder, lambda a, b: a % b if b else 0),
    (sizes.minimum, min),
    (sizes.maximum, max),
]
LEAVES = st.sampled_from(SYMBOLS) | st.integers(-9, 9)
TREES = st.recursive(LEAVES, lambda part: st.tuples(st.sampled_from(OPERATIONS), part, part), max_leaves=7)
many = settings(max_examples=max(300, settings().max_examples))


@st.composite
def points(draw):
    n = draw(st.integers(1, 40))
    position = draw(st.sampled_from(range(0, n, 4)))
    return dict(zip(SYMBOLS, [n, draw(st.integers(1, 6)), draw(st.integers(-20, 20)), position, min(4, n - position)]))


POINTS = st.lists(points(), min_size=3, max_size=3)


def build(tree):
    if isinstance(tree, tuple):
        return tree[0][0](build(tree[1]), build(tree[2]))
    return tree.size if isinstance(tree, Symbol) else tree


def meaning(tree, point):
    if isinstance(tree, tuple):
        return tree[0][1](meaning(tree[1], point), meaning(tree[2], point))
    return point.get(tree, tree)


@many
@given(TREES, POINTS)
def test_a_size_has_its_meaning_its_bounds_and_its_divisor(tree, points):
    size = build(tree)
    (low, high), step, text = bounds(size), divisor(size), spell(size, lambda symbol: symbol.name)
    for point in points:
        value = meaning(tree, point)
        assert evaluate(size, point) == value == substitute(size, point)
        assert low <= value <= high
        assert value % step == 0 if step else value == 0
        if "//" not in text:  # Python refuses to divide by zero
            assert eval(text, {symbol.name: number for symbol, number in point.items()}) == value


@many
@given(TREES, TREES, POINTS)
def test_what_is_decided_is_true(left, right, points):
    for comparison in ("lt", "le", "eq", "ne"):
        if (outcome := sizes.compare(comparison, build(left), build(right))) is not None:
            for point in points:
                assert getattr(operator, comparison)(meaning(left, point), meaning(right, point)) == outcome


@many
@given(TREES, TREES, POINTS)
def test_substitution_composes(tree, replacement, points):
    replaced = substitute(build(tree), {FREE: build(replacement)})
    for point in points:
        assert evaluate(replaced, point) == meaning(tree, point | {FREE: meaning(replacement, point)})


@given(TREES, TREES, TREES)
def test_polynomials_are_canonical(a, b, c):
    a, b, c = map(build, (a, b, c))
    assert a + b == b + a and a * b == b * a and a - a == 0
    assert (a * b) * c == a * (b * c) and a * (b + c) == a * b + a * c


n, k, t, length = N.size, K.size, TILE.position.size, TILE.tile_size.size


@pytest.mark.parametrize(
    "small, large",
    [
        (t + length, n),
        (length, 4),
        (0, t),
        (n // 4 * 4, n),
        (n, sizes.ceil_divide(n, 4) * 4),
        (n % 4, 3),
        (0, n % 4),
        (t // 4 + 1, sizes.ceil_divide(n, 4)),
        (sizes.minimum(n, t + 4), n),
        (0, n * k),
        (n * k // k, n),
    ],
    ids=str,
)
def test_what_tiling_relies_on_is_proved(small, large):
    assert at_most(small, large) and not at_most(large + 1, small)
