"""A kernel's call inside a compiled JAX function."""

import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal
from support import require, thorough

import tkdsl as tk

X = np.linspace(-2, 2, 24, dtype=np.float32).reshape(4, 6)
SETTINGS = {"rows": 2}


@tk.kernel
def affine(x, scale, shift=None, *, power=1):
    return x**power * scale + (0 if shift is None else shift)


@tk.kernel
def lookup(table, rows):
    return table[rows]


@tk.kernel
def standardized(x):
    centred = x - x.mean()
    return centred / centred.std(0), x.argmax(1), x > 0


def test_importing_leaves_jax_out():
    script = "import sys, tkdsl; tkdsl.kernel; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_call_is_one_custom_call_that_enters_no_python():
    compiled, x = jax.jit(standardized).lower(X).compile(), jnp.asarray(X)
    text = compiled.as_text()
    assert text.count('custom_call_target="tkdsl"') == 1 and " copy(" not in text
    entered = []
    for hook in (sys.setprofile, threading.setprofile):
        hook(lambda frame, *_: entered.append(frame.f_globals.get("__name__", "")))
    try:
        results = jax.block_until_ready(compiled(x))
    finally:
        sys.setprofile(None), threading.setprofile(None)
    assert not [name for name in entered if name.startswith("tkdsl")]
    for found, expected in zip(results, ((X - X.mean()) / X.std(0), X.argmax(1), X > 0), strict=True):
        assert_allclose(found, expected, atol=1e-6)


@pytest.mark.thorough
def test_threads_share_a_large_call_and_may_call_at_once():
    x = jnp.asarray(np.random.default_rng(0).normal(size=(512, 1024)), np.float32)
    compiled, found = jax.jit(lambda x: affine(x, 3.0, x[0], power=2)), []
    compiled(x)
    callers = [threading.Thread(target=lambda i=i: found.append((i, compiled(x + i)))) for i in range(4)]
    for method in (threading.Thread.start, threading.Thread.join):
        list(map(method, callers))
    assert len(found) == 4
    for i, result in found:
        assert_allclose(result, (x + i) ** 2 * 3 + (x + i)[0], atol=1e-4)


def test_subnormal_numbers_are_kept_as_in_an_eager_call():
    tiny = np.float32([1e-40, -3e-45, 2e-38])
    assert_array_equal(jax.jit(lambda x: affine(x, 0.5))(tiny), tiny * np.float32(0.5))


@pytest.mark.parametrize(
    "dtype", [jnp.bfloat16, jnp.float8_e4m3fn, *map(thorough, [jnp.float16, jnp.float8_e5m2, jnp.int8, jnp.complex64])]
)
def test_dtypes(dtype):
    kernel, x = (
        tk.kernel(lambda x: (x[::-1].astype(tk.complex64) * 2).real.astype(x.dtype)),
        jnp.asarray(X).astype(dtype),
    )
    for found in (kernel(x), jax.jit(kernel)(x)):
        assert isinstance(found, jax.Array) and found.dtype == dtype
        assert_array_equal(np.asarray(found), (np.asarray(x)[::-1].astype(np.complex64) * 2).real.astype(dtype))


@pytest.mark.parametrize(
    "dtype, scale",
    [(jnp.bfloat16, 0.3), thorough(jnp.int8, 3), *(thorough(jnp.int32, x) for x in (0.5, True, np.int16(2)))],
)
def test_a_traced_number_means_what_a_python_number_does(dtype, scale):
    x = jnp.asarray(X * 5).astype(dtype)
    expected = affine(x, scale)
    for found in (jax.jit(affine)(x, scale), jax.jit(lambda x: affine(x, scale))(x), affine(x, jnp.asarray(scale))):
        assert found.dtype == expected.dtype
        assert_array_equal(found, expected)


@pytest.mark.thorough
def test_a_traced_integer_may_bound_a_loop_but_not_a_result():
    @tk.kernel
    def prefix(x, n):
        total = tk.zeros(x.shape[1])
        for i in range(n):
            total += x[i]
        return total

    assert_allclose(jax.jit(prefix)(X, 3), X[:3].sum(0), atol=1e-6)
    assert jax.eval_shape(lambda x: tk.kernel(lambda x, n: x[:n])(x, 3), X).shape == (3, 6)
    with pytest.raises(tk.CompileError, match="shape of a result"):
        jax.jit(tk.kernel(lambda x, n: x[:n]))(X, 3)


@pytest.mark.thorough
def test_shapes_need_no_compiler_and_arrays_may_be_empty(interpreted):
    kernel = tk.kernel(lambda x, share: (tk.zeros(int(len(x) * share), tk.bfloat16),))
    assert jax.eval_shape(lambda x: kernel(x, 0.5), X) == (jax.ShapeDtypeStruct((2,), jnp.bfloat16),)
    assert jax.jit(affine.on("cpu"))(X[:0], 2.0).shape == jax.jit(affine)(X[:0], 2.0).shape == (0, 6)


def test_numbers_that_compare_equal_stay_apart(interpreted):
    signs = jax.jit(lambda x: [jnp.signbit(affine(x, zero, zero)[0]) for zero in (0.0, -0.0)])(jnp.ones(1))
    assert list(map(bool, signs)) == [False, True]


def test_loops_and_branches(interpreted):
    def step(carry, row):
        carry = jax.lax.cond(row[0] > 0, lambda: affine(carry, 2, row), lambda: affine(row, -1, X[0]))
        return carry, carry

    expected = [np.zeros(6, np.float32)]
    for row in X:
        expected.append(expected[-1] * 2 + row if row[0] > 0 else X[0] - row)
    assert_allclose(jax.lax.scan(step, expected[0], X)[1], expected[1:], atol=1e-6)


def test_a_global_is_read_when_the_call_is_traced(interpreted, monkeypatch):
    kernel = tk.kernel(lambda x: x[: SETTINGS["rows"]])
    traced = jax.jit(kernel).trace(X)
    monkeypatch.setitem(SETTINGS, "rows", 3)
    assert_array_equal(traced.lower().compile()(X), X[:2])
    assert_array_equal(jax.jit(lambda x: kernel(x))(X), X[:3])


@pytest.mark.parametrize("backend", ["cpu", "interpreter", thorough("sim")])
def test_a_bad_index_is_an_error_and_spoils_nothing(backend):
    compiled = jax.jit(lookup.on(backend))
    with pytest.raises(
        jax.errors.JaxRuntimeError, match=r"(?s)BoundsError: .*outside axis 0 of `table`.*table\[rows\]"
    ):
        compiled(X, np.int32([1, 7])).block_until_ready()
    assert_array_equal(compiled(X, np.int32([1, -1])), X[[1, -1]])


@pytest.mark.thorough
def test_a_kernel_prints(capsys):
    @tk.kernel
    def loud(x):
        print("first", x[0, 0])
        return x + 1

    assert_array_equal(jax.jit(loud)(X), X + 1)
    assert capsys.readouterr().out == "first -2\n"


@pytest.mark.thorough
def test_lists(interpreted):
    @tk.kernel
    def clipped(xs, limit):
        norm = tk.sqrt(sum((x * x).sum() for x in xs))
        return [x * limit for x in xs], [x / norm for x in xs]

    xs = [jnp.asarray(X, jnp.bfloat16), jnp.asarray(X[0])]
    for found, expected in zip(*map(jax.tree.leaves, (jax.jit(clipped)(xs, 0.5), clipped(xs, 0.5))), strict=True):
        assert found.dtype == expected.dtype
        assert_array_equal(found, expected)
    gradients = jax.jit(jax.grad(lambda xs, limit: sum(x.sum() for x in clipped(xs, limit)[0]), (0, 1)))([X, X[0]], 0.5)
    assert_allclose(gradients[1], X.sum() + X[0].sum(), rtol=1e-6)
    assert_array_equal(gradients[0][1], [0.5] * 6)


def test_each_weak_scalar_in_a_list_has_its_own_value(interpreted):
    kernel, xs = tk.kernel(lambda xs: [x * 2 for x in xs]), [jnp.asarray(1.0), jnp.asarray(3.0), jnp.asarray([5.0, 7])]
    for function in (kernel, jax.jit(kernel)):
        assert [x.tolist() for x in function(xs)] == [2, 6, [10, 14]]


@tk.kernel
def clear(x):
    x[:] = 0


@tk.kernel
def clear_all(xs):
    for x in xs:
        x[:] = 0


@pytest.mark.parametrize(
    "function, message",
    [
        (clear, "writes `x`, but JAX's arrays are immutable"),
        (lambda x: clear_all([x, x]), "writes `xs`, but JAX's arrays are immutable"),
        (lambda x: affine(jax.new_ref(x), 2), r"pass `x\[...\]`"),
        (lambda x: affine({"x": x}, 2), r"pass `list\(x.values\(\)\)`"),
        (lambda x: affine(x, 2, power=x[0, 0]), "`power` has to have a value"),
        (lambda x: affine(x.astype(jnp.int4), 2), "unsupported dtype int4"),
        (lambda x: affine(x, jax.random.key(0)), "unsupported dtype key"),
        (lambda x: affine(x, x.T), "broadcast"),
        (lambda x: affine(x, "2"), "must be an array"),
        (lambda x: tk.kernel(lambda y: y * x)(x), "Tracer|tracing"),
        (lambda x: affine.compile_for(x, 2), "`x` has to have a value"),
        pytest.param(lambda x: affine(x, require("torch").ones(6)), "JAX cannot trace", marks=pytest.mark.thorough),
    ],
)
def test_what_cannot_work_is_an_error(function, message):
    with pytest.raises(tk.Error, match=message):
        jax.eval_shape(function, X)


def test_64_bits():
    kernel, x = tk.kernel(lambda x: (x.sum(), x.mean())), jnp.full(4, 1 << 30)
    for function, error in (kernel, tk.ArgumentError), (jax.jit(kernel), (jax.errors.JaxRuntimeError, ValueError)):
        assert_array_equal(function(x // 4)[0], np.int32(1 << 30), strict=True)
        assert_array_equal(function(x // 4)[1], np.float32(1 << 28), strict=True)
        with pytest.raises(error, match="do not fit in int32"):
            jax.block_until_ready(function(x))
    with jax.enable_x64():
        assert jax.jit(kernel.on("interpreter"))(x)[0] == 1 << 32


def test_narrowed_results_have_gradients_and_come_from_lists(interpreted):
    square = tk.kernel(lambda x: x.astype(tk.float64) ** 2)
    assert_array_equal(jax.jit(jax.vmap(jax.grad(square)))(X[0]), 2 * X[0], strict=True)
    places = jax.jit(tk.kernel(lambda xs: [x.argmax(-1) for x in xs]))([X])
    assert_array_equal(places[0], np.int32([5] * 4), strict=True)


def test_jax_names_dtypes(interpreted):
    kernel = tk.kernel(lambda x, *, dtype: x.astype(dtype) if x.dtype == jnp.float32 else tk.zeros(1, jnp.bool_))
    assert jax.eval_shape(lambda x: kernel(x, dtype=jnp.bfloat16), X).dtype == jnp.bfloat16
    assert jax.eval_shape(lambda x: kernel(x > 0, dtype=None), X).dtype == bool


def test_other_platforms_and_symbolic_shapes_are_refused():
    with pytest.raises(tk.BackendError, match="cannot run on tpu"):
        jax.jit(affine).trace(X, 2.0).lower(lowering_platforms=("tpu",))
    with pytest.raises(tk.ArgumentError, match="symbolic shape"):
        jax.eval_shape(affine, jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32), 2.0)


def test_sharded_arrays_need_shard_map(interpreted):
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
    x, scale = jax.device_put(X, NamedSharding(mesh, PartitionSpec("rows"))), jnp.asarray(X[0])
    for function in (affine, jax.jit(affine)):
        with pytest.raises(tk.ArgumentError, match="shard_map"):
            function(x, 2.0)
    specs = {"in_specs": (PartitionSpec("rows"), PartitionSpec()), "out_specs": PartitionSpec("rows")}
    sharded = jax.shard_map(lambda x, scale: affine(x, scale), mesh=mesh, **specs)
    value, gradient = jax.jit(jax.value_and_grad(lambda scale: jnp.sum(sharded(x, scale) ** 2)))(scale)
    assert_allclose(value, np.sum((X * X[0]) ** 2), rtol=1e-6)
    assert_allclose(gradient, 2 * X[0] * np.sum(X * X, 0), rtol=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("ending", ["kept = compiled(x, rows)", "compiled(x, rows)", "compiled(x, rows + 999)"])
def test_a_process_may_exit_with_calls_pending(tmp_path, ending):
    (script := tmp_path / "script.py").write_text(f"""
import jax, numpy, tkdsl as tk
lookup = tk.kernel(lambda x, rows: x[rows])
@tk.kernel
def loud(x):
    print("done")
    return x
@jax.jit
def compiled(x, rows):
    return loud(lookup(jax.lax.fori_loop(0, 300, lambda _, y: y @ x, x), rows))
x, rows = numpy.eye(400, dtype="f"), numpy.int32([1])
{ending}
""")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "done\n" or not ending.startswith("kept")


@pytest.mark.thorough
def test_an_executable_from_another_process_is_refused(tmp_path):
    from jax.experimental.serialize_executable import serialize

    (tmp_path / "saved").write_bytes(serialize(jax.jit(lambda x: affine(x, 7.0)).lower(X).compile())[0])
    script = f"""
import jax, numpy, tkdsl.jax.handler
from jax.experimental.serialize_executable import deserialize_and_load
tkdsl.jax.handler.handler()
trees = jax.tree.structure(((0,), {{}})), jax.tree.structure(0)
loaded = deserialize_and_load(open({str(tmp_path / "saved")!r}, "rb").read(), *trees)
loaded(numpy.ones((4, 6), "f")).block_until_ready()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1 and "that another process compiled" in done.stderr
