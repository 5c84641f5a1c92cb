"""For each function that NumPy also has, a Hypothesis strategy for its calls, and the means to run one."""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tkdsl as tk

FLOATS, INTEGERS = ["float32", "float64", "float16"], ["int32", "int64", "uint8"]
MOVED = ["float32", "int64", "bool", "complex64"]
ORDERED = ["float32", "float64", "int32"]
SUMMED = [*ORDERED, "complex64"]
SIZES = [0, 1e-320, 1e-45, 1e-38, 1e-20, 1e-4, 0.3, 0.5, 1 - 2**-24, 1, 1 + 2**-23, np.pi / 2, 2.5, 11, 89, 710, 1e4]
SIZES += [3e8, 1e18, 2e19, 3e38, 1e160, 1.7e308, np.inf, np.nan]


class Call(NamedTuple):
    """NumPy arrays among the arguments, also in a list, reach the kernel at run time. The rest are constants."""

    args: tuple
    kwargs: dict


class Slot(NamedTuple):
    number: int


def filled(item, arrays):
    if isinstance(item, list):
        return [filled(part, arrays) for part in item]
    return arrays[item.number] if isinstance(item, Slot) else item


@tk.kernel
def caller(a=None, b=None, c=None, *, function, args, kwargs):
    return function(*filled(args, (a, b, c)), **{name: filled(item, (a, b, c)) for name, item in kwargs.items()})


def slotted(function, call):
    """The arguments and the constants with which `caller` makes the call."""
    arrays = []

    def slot(item):
        if isinstance(item, np.ndarray):
            arrays.append(item)
            return Slot(len(arrays) - 1)
        return list(map(slot, item)) if isinstance(item, list) else item

    args, kwargs = slot(list(call.args)), {name: slot(item) for name, item in call.kwargs.items()}
    return arrays, {"function": function, "args": args, "kwargs": kwargs}


def run(function, call, backend="interpreter"):
    arrays, constants = slotted(function, call)
    return caller.on(backend)(*arrays, **constants)


def hard_values(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        return np.array([0, 1, 2, 7, 31, 64, -1, -5, limits.min, limits.max]).astype(dtype)
    with np.errstate(over="ignore"):
        return np.array([*SIZES, *np.negative(SIZES)]).astype(dtype)


def with_hard_values(*operands):
    """The operands, followed by every combination of hard values."""
    grids = np.meshgrid(*(hard_values(x.dtype.name) for x in operands))
    return Call(tuple(np.concatenate([x, grid.ravel()]) for x, grid in zip(operands, grids)), {})


def elementwise(arity, dtypes):
    operands = st.sampled_from(dtypes).flatmap(lambda dtype: hnp.arrays(dtype, (arity, 4), fill=st.nothing()))
    return operands.map(lambda rows: with_hard_values(*rows))


class Draws:
    """The parts of a call, from one drawn seed, so that even a few examples differ in every part. `x` is an array."""

    def __init__(self, seed, dtypes, least_rank, least_size):
        self.numbers = np.random.default_rng(seed)
        self.dtype = self.choose(*dtypes)
        self.shape = self.choose(*[x for x in SHAPES if len(x) >= least_rank and min(x, default=1) >= least_size])
        self.x, self.rank = self.array(self.shape), len(self.shape)

    def array(self, shape):
        """Small whole numbers, so that any order of summation is exact."""
        real, imag = self.numbers.integers(-3, 4, (2, *np.broadcast_shapes(shape)))
        return np.asarray(real + 1j * imag if self.dtype == "complex64" else real).astype(self.dtype)

    def choose(self, *options):
        return options[self.numbers.integers(len(options))]

    def integer(self, low, high):
        return int(self.numbers.integers(low, high + 1))

    def flag(self):
        return self.choose(False, True)

    def axis(self, rank=None):
        return self.integer(-(rank or self.rank), (rank or self.rank) - 1)

    def axes(self, count=None):
        order = self.numbers.permutation(self.rank)[: self.integer(0, self.rank) if count is None else count]
        return tuple(int(axis) - self.choose(0, self.rank) for axis in order)

    def any_axes(self):
        return self.choose(None, self.axis(), self.axes())


SHAPES = [(), (1,), (7,), (0,), (4, 6), (5, 1), (3, 0), (2, 3, 4), (1, 4, 1), (3, 3, 2)]


def calls(make, dtypes=MOVED, least_rank=1, least_size=0):
    return st.integers(0, 1 << 32).map(lambda seed: make(Draws(seed, dtypes, least_rank, least_size)))


def call(*args, **kwargs):
    return Call(args, kwargs)


def each(names, strategy):
    return dict.fromkeys(names.split(), strategy)


def _reduction(d):
    return call(d.x, axis=d.any_axes(), keepdims=d.flag())


def _search(d):
    a, side = d.array(d.choose(0, 1, 9, 40)), d.choose("left", "right")
    return call(a, d.x, side=side, sorter=a.argsort()) if d.flag() else call(np.sort(a), d.x, side=side)


def _tensordot(d):
    axes = d.axes()
    other = d.array((2, *(d.shape[axis] for axis in axes)))
    by_count = call(d.x, d.array((*d.shape[-1:], 3)), axes=1)
    return d.choose(call(d.x, other, axes=(axes, tuple(range(1, other.ndim)))), by_count, call(d.x, other, axes=0))


def _pad(d):
    def pairs(low, high):
        each_axis = tuple((d.integer(low, high), d.integer(low, high)) for _ in d.shape)
        return d.choose(each_axis, each_axis[0], each_axis[0][0])

    mode = d.choose("constant", "constant", "edge", "reflect", "symmetric", "wrap")
    return call(d.x, pairs(0, 9), mode, **({"constant_values": pairs(0, 3)} if mode == "constant" else {}))


def _split(d, counts):
    axis = d.axis()
    return call(d.x, d.choose(*counts(d.shape[axis]), (1, 3), (-1,), (4, 2, 9)), axis=axis)


def _indices(d, axis, shape):
    return np.asarray(d.numbers.integers(-d.shape[axis], d.shape[axis], shape))


def _diagonal(d):
    return call(d.x, d.integer(-5, 5), *d.axes(2))


def _transform(d):
    axis, n, norm = d.axis(), d.choose(2, 4, 8, 16), d.choose(None, "ortho", "forward")
    x = d.array(np.where(np.arange(d.rank) == axis % d.rank, d.choose(1, 5, 40), d.shape).tolist())
    return call(x, n=n, axis=axis, norm=norm)


def _transforms(d):
    x = d.array([max(n, 1) for n in d.shape])
    return call(x, s=(d.choose(1, 4), 8), axes=d.axes(2), norm=d.choose(None, "ortho"))


CALLS = {
    **each(
        "exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan tanh sinh cosh asin acos atan asinh acosh atanh arcsin "
        "arccos arctan arcsinh arccosh arctanh",
        elementwise(1, [*FLOATS, "int32"]),
    ),
    **each(
        "abs absolute sign negative positive square floor ceil trunc round isnan isinf isfinite signbit",
        elementwise(1, FLOATS + INTEGERS),
    ),
    **each("reciprocal rint", elementwise(1, FLOATS)),
    **each("atan2 arctan2 hypot copysign logaddexp divide true_divide", elementwise(2, [*FLOATS, "int32"])),
    **each("nextafter pow power", elementwise(2, FLOATS)),
    **each(
        "add subtract multiply floor_divide remainder mod maximum minimum equal not_equal less less_equal greater "
        "greater_equal",
        elementwise(2, FLOATS + INTEGERS),
    ),
    **each("bitwise_and bitwise_or bitwise_xor", elementwise(2, [*INTEGERS, "bool"])),
    **each("bitwise_left_shift bitwise_right_shift left_shift right_shift", elementwise(2, INTEGERS)),
    **each("bitwise_invert bitwise_not invert", elementwise(1, [*INTEGERS, "bool"])),
    **each("logical_and logical_or logical_xor", elementwise(2, MOVED[:3])),
    "logical_not": elementwise(1, MOVED[:3]),
    "clip": calls(lambda d: call(d.x, min=d.choose(None, -1, d.array(d.shape)), max=d.choose(None, 2)), ORDERED),
    "where": calls(lambda d: call(d.x != 0, d.x, d.array(d.shape[1:]))),
    "astype": calls(lambda d: call(d.x, np.dtype(d.choose(*MOVED))), MOVED[:3]),
    **each("real imag conj conjugate angle", calls(lambda d: call(d.x), ["complex64", "complex64", "float32"], 0)),
    # Making
    **each("zeros ones", calls(lambda d: call(d.shape, dtype=d.dtype), least_rank=0)),
    **each("zeros_like ones_like", calls(lambda d: call(d.x, dtype=d.choose(None, "int32")), least_rank=0)),
    **each("empty", calls(lambda d: call((0, *d.shape), dtype=d.dtype))),
    **each("empty_like", calls(lambda d: call(d.x[:0]))),
    "full": calls(lambda d: call(d.shape, 1, dtype=d.dtype)),
    "full_like": calls(lambda d: call(d.x, 1)),
    "arange": calls(lambda d: call(d.integer(-4, 4), d.integer(-9, 9), d.choose(1, -2, 0.25, -0.7))),
    "eye": calls(lambda d: call(d.integer(0, 5), d.choose(None, 3), k=d.integer(-3, 3), dtype=d.dtype)),
    "linspace": calls(
        lambda d: call(d.choose(-1, d.x), 2.5, d.integer(0, 9), endpoint=d.flag(), dtype=d.dtype), ORDERED
    ),
    "meshgrid": calls(lambda d: call(*map(d.array, d.shape), indexing=d.choose("xy", "ij"))),
    **each(
        "asarray array",
        calls(lambda d: call(d.choose(d.x, [d.x, d.x], d.x.tolist()), dtype=d.choose(*SUMMED)), MOVED[:3], 1, 1),
    ),
    **each("tril triu", calls(lambda d: call(d.x, k=d.integer(-3, 3)), least_rank=2)),
    # Shaping
    "reshape": calls(lambda d: call(d.x, d.choose(-1, d.shape[::-1]))),
    "ravel": calls(lambda d: call(d.x), least_rank=0),
    "squeeze": calls(lambda d: call(d.x[None], axis=d.choose(None, 0, (0,))), least_rank=0),
    "expand_dims": calls(lambda d: call(d.x, axis=d.choose(d.axis(d.rank + 1), (-1, 0))), least_rank=0),
    "moveaxis": calls(lambda d: call(d.x, axes := d.axes(), d.axes(len(axes)))),
    **each("permute_dims transpose", calls(lambda d: call(d.x, d.axes(d.rank)))),
    "matrix_transpose": calls(lambda d: call(d.x), least_rank=2),
    "flip": calls(lambda d: call(d.x, axis=d.any_axes())),
    "roll": calls(
        lambda d: call(d.x, d.choose(d.integer(-9, 9), (1, -2)), axis=d.choose(None, d.axis(), (d.axis(), d.axis())))
    ),
    "tile": calls(lambda d: call(d.x, d.choose(2, 0, (2, 1), (1, 2, 1, 3))), least_rank=0),
    "repeat": calls(lambda d: call(d.x, d.integer(0, 3), axis=d.choose(None, d.axis()))),
    "pad": calls(_pad, least_size=1),
    "broadcast_to": calls(lambda d: call(d.x, (2, *d.shape))),
    "broadcast_arrays": calls(lambda d: call(d.x, d.array((2, *[1] * d.rank)))),
    **each("concat concatenate", calls(lambda d: call([d.x, d.array(d.shape)], axis=d.choose(None, d.axis())))),
    "stack": calls(lambda d: call([d.x, d.array(d.shape)], axis=d.axis(d.rank + 1))),
    "unstack": calls(lambda d: call(d.x, axis=d.axis()), least_size=1),
    "split": calls(lambda d: _split(d, lambda length: [n for n in (1, 2, 3) if length % n == 0])),
    "array_split": calls(lambda d: _split(d, lambda length: [2, 3, 5])),
    "take": calls(
        lambda d: call(d.x, _indices(d, axis := d.axis(), d.choose((), (5,), (2, 2))), axis=d.choose(None, axis)),
        least_size=1,
    ),
    "take_along_axis": calls(lambda d: call(d.x, _indices(d, axis := d.axis(), d.shape), axis=axis), least_size=1),
    "diagonal": calls(_diagonal, least_rank=2),
    # Reducing and scanning
    **each("sum prod", calls(_reduction, ["float64", "int32", "complex64"])),
    **each("any all count_nonzero", calls(_reduction)),
    **each("max min amax amin", calls(_reduction, ORDERED, least_size=1)),
    "mean": calls(_reduction, SUMMED, least_size=1),
    **each("var std", calls(lambda d: call(d.x, axis=d.axis(), correction=d.choose(0, 0.5)), SUMMED, least_size=1)),
    **each("argmax argmin", calls(lambda d: call(d.x, axis=d.choose(None, d.axis())), ORDERED, least_size=1)),
    **each(
        "cumulative_sum cumulative_prod", calls(lambda d: call(d.x, axis=d.axis(), include_initial=d.flag()), SUMMED)
    ),
    "diff": calls(
        lambda d: call(d.x, n=d.integer(0, 3), axis=d.axis(), **d.choose({}, {"prepend": d.array(())}, {"append": d.x}))
    ),
    "isin": calls(lambda d: call(d.x, d.array(d.choose(0, 3, (2, 1))), invert=d.flag())),
    # Sorting
    **each("sort argsort", calls(lambda d: call(d.x, axis=d.choose(None, d.axis()), stable=True), [*ORDERED, "bool"])),
    "searchsorted": calls(_search, ORDERED, least_rank=0),
    # Products
    "matmul": calls(lambda d: call(d.x, d.array((d.shape[-1], *d.choose((), (3,))))), SUMMED),
    "dot": calls(lambda d: call(d.x, d.array(d.choose((), d.shape[-1:], (2, d.shape[-1], 3)))), SUMMED),
    "tensordot": calls(_tensordot, SUMMED),
    "vecdot": calls(lambda d: call(d.x, d.array((2, *d.shape)), axis=d.integer(-d.rank, -1)), SUMMED),
    "outer": calls(lambda d: call(d.x, d.array(3)), SUMMED),
    "trace": calls(_diagonal, SUMMED, least_rank=2),
    # The extensions
    **each("fft.fft fft.ifft fft.irfft fft.hfft", calls(_transform, ["complex64", "float32"])),
    **each("fft.rfft fft.ihfft", calls(_transform, ["float32"])),
    **each("fft.fftn fft.ifftn fft.irfftn fft.fft2 fft.ifft2 fft.irfft2", calls(_transforms, ["complex64"], 2)),
    **each("fft.rfftn fft.rfft2", calls(_transforms, ["float32"], 2)),
    **each("fft.fftfreq fft.rfftfreq", calls(lambda d: call(d.integer(1, 9), d=d.choose(1.0, 0.3)))),
    **each("fft.fftshift fft.ifftshift", calls(lambda d: call(d.x, axes=d.choose(None, d.axis(), d.axes(1))))),
    **each("linalg.diagonal linalg.trace", calls(lambda d: call(d.x, offset=d.integer(-2, 2)), SUMMED, 2)),
    "linalg.cross": calls(lambda d: call(d.array((3, *d.shape)), d.array((3, *d.shape)), axis=0), SUMMED),
    "linalg.matrix_power": calls(lambda d: call(d.array((*d.shape, 3, 3)), d.integer(0, 5)), SUMMED, 0),
    "linalg.cholesky": calls(
        lambda d: call(d.array((*d.shape, 1, 1)) ** 2 + np.diag([1, 2, 3]).astype(d.dtype), upper=d.flag()),
        FLOATS[:2],
        0,
    ),
    "linalg.vector_norm": calls(
        lambda d: call(d.x, axis=d.axis(), keepdims=d.flag(), ord=d.choose(0, 1, 2, 3, np.inf)), SUMMED, 1, 1
    ),
    "linalg.matrix_norm": calls(
        lambda d: call(d.x, keepdims=d.flag(), ord=d.choose("fro", 1, -1, np.inf, -np.inf)), SUMMED, 2, 1
    ),
    "linalg.norm": calls(lambda d: call(d.x, d.choose(None, 1, np.inf), d.choose(d.axis(), d.axes(2))), SUMMED, 2, 1),
}

# The functions whose results are constants: each gives something that a kernel and NumPy must agree on.
QUESTIONS = {
    "finfo": lambda xp, x: (xp.finfo(x.dtype).eps, xp.finfo(xp.float16).max, xp.finfo(xp.float64).smallest_normal > 0),
    "iinfo": lambda xp, x: (xp.iinfo(xp.int8).min, xp.iinfo(xp.uint32).max, xp.iinfo(xp.int16).bits),
    "can_cast": lambda xp, x: (xp.can_cast(x, xp.float64), xp.can_cast(xp.int64, x.dtype)),
    "isdtype": lambda xp, x: (xp.isdtype(x.dtype, ("bool", "real floating")), xp.isdtype(xp.uint8, "signed integer")),
    "result_type": lambda xp, x: (xp.result_type(x, 1.5) == xp.float32, xp.result_type(xp.int8, xp.uint8) == xp.int16),
    "broadcast_shapes": lambda xp, x: xp.broadcast_shapes((4, 1), x.shape, ()),
}
