"""The Python array API standard, and NumPy's other spellings, against NumPy."""

import operator
import warnings

import numpy as np
import pytest
from frontend.kit import counting, refusal, underlined
from fusion.tools import kernel_from, normal
from gradients.derived import assert_matches_differences, gradients
from hypothesis import given, settings
from library.calls import CALLS, QUESTIONS, run, with_hard_values
from support import thorough

import tkdsl as tk

# The functions of the standard's main namespace, in its version 2025.12.
STANDARD = """
abs acos acosh add all any arange argmax argmin argsort asarray asin asinh astype atan atan2 atanh bitwise_and
bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor broadcast_arrays broadcast_shapes
broadcast_to can_cast ceil clip concat conj copysign cos cosh count_nonzero cumulative_prod cumulative_sum diff divide
empty empty_like equal exp expand_dims expm1 eye finfo flip floor floor_divide from_dlpack full full_like greater
greater_equal hypot iinfo imag isdtype isfinite isin isinf isnan less less_equal linspace log log10 log1p log2 logaddexp
logical_and logical_not logical_or logical_xor matmul matrix_transpose max maximum mean meshgrid min minimum moveaxis
multiply negative nextafter nonzero not_equal ones ones_like permute_dims positive pow prod real reciprocal remainder
repeat reshape result_type roll round searchsorted sign signbit sin sinh sort sqrt square squeeze stack std subtract sum
take take_along_axis tan tanh tensordot tile tril triu trunc unique_all unique_counts unique_inverse unique_values
unstack var vecdot where zeros zeros_like
""".split()  # noqa: SIM905
SHAPED_BY_DATA = {"nonzero", "unique_all", "unique_counts", "unique_inverse", "unique_values"}
BETWEEN_LIBRARIES = {"from_dlpack"}  # a kernel's arguments already come through DLPack
TOLERANCES = {"float16": 1e-3, "float32": 1e-5, "float64": 1e-13, "complex64": 1e-5}
EXACT = {"copysign", "nextafter", "trunc", "round", "rint", "floor", "ceil"}
ZEROS_OF_EITHER_SIGN = {"maximum", "minimum", "sign", "nextafter"}  # NumPy's differ by dtype or by processor


def assert_like_numpy(name, got, want, signs=False):
    got, want = np.asarray(got), np.asarray(want)
    assert got.shape == want.shape
    if (want.dtype, got.dtype) in (("float64", "float32"), ("complex128", "complex64")):  # the default dtypes
        want = want.astype(got.dtype)
    assert got.dtype == want.dtype
    tolerance = 0 if name in EXACT else TOLERANCES.get(want.dtype.name, 0)
    flushed = np.finfo(want.dtype).smallest_normal if tolerance else 0
    if name.startswith("fft."):  # the error of a transform is relative to its largest result
        tolerance, flushed = 0, 1e-6 * np.abs(want).max(initial=0)
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=flushed)
    if signs and want.dtype.kind == "f" and name not in ZEROS_OF_EITHER_SIGN:
        np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def compare(name, call, backend):
    function = operator.attrgetter(name)
    with warnings.catch_warnings(action="ignore"):
        got, want = run(function(tk), call, backend), function(np)(*call.args, **call.kwargs)
        assert isinstance(got, tuple) == isinstance(want, tuple | list)
        is_elementwise = isinstance(function(np), np.ufunc) and not function(np).signature
        for ours, theirs in zip(got, want, strict=True) if isinstance(got, tuple) else [(got, want)]:
            assert_like_numpy(name, ours, theirs, signs=is_elementwise)


def test_no_function_of_the_standard_is_missing():
    wanted = set(STANDARD) - SHAPED_BY_DATA - BETWEEN_LIBRARIES
    assert wanted - set(tk.__all__) == wanted - {*CALLS, *QUESTIONS} == set()


@pytest.mark.parametrize("extension", ["fft", "linalg"])
def test_every_function_of_an_extension_is_compared(extension):
    module = getattr(tk, extension)
    own = {name for name in module.__all__ if getattr(module, name) is not getattr(tk, name, None)}
    assert {f"{extension}.{name}" for name in own} <= set(CALLS)
    assert extension == "linalg" or own == set(np.fft.__all__)


@pytest.mark.parametrize(
    "backend, examples", [("interpreter", 3), thorough("interpreter", 60), thorough("cpu", 4), thorough("sim", 2)]
)
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.sampled(100)
def test_agrees_with_numpy(name, backend, examples):
    @settings(max_examples=examples * settings().max_examples // 25)
    @given(CALLS[name])
    def agrees(call):
        compare(name, call, backend)

    agrees()


@pytest.mark.parametrize("name", QUESTIONS)
def test_answers_as_numpy_does(name):
    question, x = QUESTIONS[name], counting(3)
    assert [answer.item() for answer in tk.kernel(lambda x: question(tk, x)).on("interpreter")(x)] == [*question(np, x)]


@pytest.mark.parametrize("dtype", ["float32", thorough("float64"), thorough("float16")])
@pytest.mark.parametrize("backend", ["cpu", thorough("sim")])
def test_hard_values_on_a_compiled_back_end(backend, dtype):
    unary = "tan asin acos atan sinh cosh asinh acosh atanh log10 trunc signbit".split()  # noqa: SIM905
    binary = "atan2 hypot copysign logaddexp nextafter".split()  # noqa: SIM905

    def together(xp, x, y):
        return [getattr(xp, name)(x) for name in unary] + [getattr(xp, name)(x, y) for name in binary]

    x, y = with_hard_values(*normal(2, 500, dtype=dtype)).args
    with warnings.catch_warnings(action="ignore"):
        results = tk.kernel(lambda x, y: together(tk, x, y)).on(backend)(x, y)
        for name, got, want in zip(unary + binary, results, together(np, x, y), strict=True):
            assert_like_numpy(name, got, want, signs=True)


def rearranged(xp, x, shift):
    mirrored = xp.pad(xp.roll(x, shift, axis=1) + xp.roll(x, -1, axis=0), ((1, 2), (3, 0)), "reflect")
    left, right = xp.split(xp.flip(xp.tile(x, (1, 2)), 1), 2, axis=1)
    return mirrored, xp.pad(xp.diff(left * right) + xp.eye(x.shape[0], x.shape[1] - 1, 1, x.dtype), 2)


@pytest.mark.parametrize("backend", ["cpu", thorough("sim")])
def test_moves_fuse_and_take_run_time_numbers(backend):
    x, kernel = counting(9, 21), tk.kernel(lambda x, shift: rearranged(tk, x, shift)).on(backend)
    for shift in (4, 11):
        for got, want in zip(kernel(x, shift), rearranged(np, x, shift), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


def test_a_roll_may_be_by_a_loaded_number_and_inside_a_grid():
    def rolled_rows(x, shifts):
        out = tk.empty_like(x)
        for i in tk.grid(len(x)):
            out[i] = tk.roll(x[i], shifts[i])
        return out

    x, shifts = counting(3, 5), np.array([-7, 0, 2])
    np.testing.assert_array_equal(tk.kernel(rolled_rows).on("interpreter")(x, shifts), list(map(np.roll, x, shifts)))


def test_views_of_memory_can_be_stored_into():
    def marked(x):
        tk.moveaxis(tk.expand_dims(tk.asarray(x), 0), 1, -1).squeeze(0)[0] = -1

    tk.kernel(marked).on("interpreter")(x := counting(2, 3))
    assert x.tolist() == [[-1, 1, 2], [-1, 4, 5]]


@pytest.mark.parametrize(
    "line",
    [
        "tk.tan(x / 3) + tk.asin(x / 5) * tk.acos(y / 5) + tk.atan(x) + tk.atan2(x, y) + tk.hypot(x, y)",
        "tk.sinh(x) * tk.cosh(y) + tk.asinh(x) + tk.acosh(y * y + 1.5) + tk.atanh(x / 5) + tk.log10(x * x)",
        "tk.logaddexp(x, y) + tk.copysign(x, y) + tk.nextafter(x, y) + tk.trunc(x) * tk.reciprocal(y * y + 1)",
        "tk.roll(x, (1, -9), (0, 1)) * tk.flip(y), tk.pad(x, 2, 'wrap'), tk.pad(y, 1), tk.tile(x, 2), tk.diff(y)",
        "tk.outer(x[0], y), tk.vecdot(x, y), tk.trace(x, 1), tk.cumulative_prod(x, axis=1, include_initial=True)",
    ],
)
def test_gradients_match_differences(line):
    arguments = [normal(4, 6, dtype=np.float64, seed=seed) for seed in range(2)]
    assert_matches_differences(kernel_from(f"def program(x, y):\n    return {line}\n"), arguments)


@pytest.mark.parametrize(
    "function, x, slopes",
    [
        (tk.sinh, [0, -0.0], [1, 1]),
        (tk.asinh, [0, 1e30, -1e30], [1, 1e-30, 1e-30]),
        (tk.acosh, [1e30], [1e-30]),
        (tk.atan, [0, 1e15, 1e30, np.inf], [1, 1e-30, 0, 0]),
        (lambda x: tk.hypot(x, x), [0, 1e30, -1e-30], [0, 2**0.5, -(2**0.5)]),
        (lambda x: tk.logaddexp(x, 1), [1, -np.inf, 1e30], [0.5, 0, 1]),
    ],
)
def test_gradients_at_the_edges(function, x, slopes):
    (found,) = gradients(lambda x: function(x), [np.float32(x)], [np.ones(len(x), np.float32)])
    np.testing.assert_allclose(found, slopes, rtol=1e-5)


@pytest.mark.parametrize(
    "call, cause",
    [
        ("tk.squeeze(x, 0)", "whose size is not 1"),
        ("tk.expand_dims(x, 3)", "not an axis"),
        ("tk.moveaxis(x, (0, 1), 0)", "differ in length"),
        ("tk.roll(x, 0.5)", "must be an integer"),
        ("tk.roll(x, (1, 2, 3), (0, 1))", "differ in length"),
        ("tk.tile(x, -1)", "negative"),
        ("tk.split(x, 2)", "no 2 equal parts"),
        ("tk.split(x, 0)", "into 0 parts"),
        ("tk.pad(x, -1)", "negative"),
        ("tk.pad(x, (1, 2, 3))", "does not fit"),
        ("tk.pad(x, 1, 'median')", "no mode 'median'"),
        ("tk.pad(x[:0], 1, 'edge')", "empty axis"),
        ("tk.tensordot(x, x[:1], 1)", "cannot sum over"),
        ("tk.vecdot(x, x[:, :1])", "differ in length"),
        ("tk.cumulative_sum(x)", "needs an `axis`"),
        ("tk.meshgrid(x, indexing='yx')", "no indexing"),
        ("tk.eye(-1)", "negative"),
        ("tk.arange(0, 1, 0.0)", "no end"),
        ("tk.finfo(tk.int8)", "not a float"),
        ("tk.tan(x, x)", "too many"),
    ],
)
def test_a_bad_call_is_refused_at_the_users_line(call, cause):
    error = refusal(kernel_from(f"def program(x):\n    return {call}\n"), counting(3, 4), error=tk.Error)
    assert cause in error.message and underlined(error) == call
