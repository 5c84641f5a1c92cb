"""Gradients and `vmap` of kernels, against the same math in `jax.numpy`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import grad, jit, vmap
from numpy.testing import assert_allclose
from support import thorough

import tkdsl as tk

pytestmark = [pytest.mark.usefixtures("interpreted"), pytest.mark.filterwarnings("error::UserWarning")]
RANDOM = np.random.default_rng(0)
X, W, XS = (np.float32(RANDOM.normal(size=shape)) for shape in [(4, 3), (3, 3), (5, 4, 3)])


@tk.kernel
def layer(x, w, scale=0.5):
    return tk.softmax(x @ w * scale, -1) * x


def layer_in_jax(x, w, scale=0.5):
    return jax.nn.softmax(x @ w * scale, -1) * x


@tk.kernel
def recurrence(x, w, scale=0.5):
    out = tk.empty_like(x)
    for d in tk.grid(tk.tiles(x.shape[1])):
        state = tk.zeros(d)
        for t in range(len(x)):
            state = tk.tanh(w[0, d] * state + x[t, d] * scale)
            out[t, d] = state
    return out


def recurrence_in_jax(x, w, scale=0.5):
    return jax.lax.scan(lambda state, row: (jnp.tanh(w[0] * state + row * scale),) * 2, jnp.zeros(3), x)[1]


@tk.kernel
def supplied(x, w, scale=0.5, unused=None, *, slope=1):
    return tk.stop_gradient(tk.sin(x @ w) * scale)


@supplied.backward
def supplied_backward(grads, outputs, x, w, scale, unused, *, slope):
    inner = slope * grads * jnp.cos(x @ w) * scale
    return inner @ w.T, x.T @ inner, jnp.sum(grads * outputs / scale)


@tk.kernel
def wide_statistics(x, w, scale=0.5):
    """Its gradient saves float64 sums and int64 indices, which JAX does not have by default."""
    norm = tk.sqrt((x.astype(tk.float64) ** 2).sum(-1, keepdims=True))
    return (x / norm).astype(tk.float32) * tk.topk(x @ w, 1)[0] * scale


def wide_statistics_in_jax(x, w, scale=0.5):
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True) * (x @ w).max(-1, keepdims=True) * scale


PAIRS = {
    "math": (layer, layer_in_jax),
    "loops": (recurrence, recurrence_in_jax),
    "supplied": (supplied, lambda x, w, scale=0.5: jnp.sin(x @ w) * scale),
    "wide": (wide_statistics, wide_statistics_in_jax),
}


def loss(f):
    return lambda *args: jnp.sum(f(*args) ** 2)


def scanned(f):
    return lambda w: jax.lax.scan(lambda x, row: (f(x + row, w), None), X, XS)[0]


USES = {
    "value_and_grad": lambda f: jax.value_and_grad(loss(f), (0, 1, 2))(X, W, 0.7),
    "vjp": lambda f: jax.vjp(f, X, W)[1](X),
    "jit of grad": lambda f: jit(grad(loss(f), 1))(X, W),
    "grad of jit": lambda f: grad(loss(jit(f)))(X, W),
    "second": lambda f: jit(grad(loss(grad(loss(f))), 1))(X, W),
    "checkpoint": lambda f: jit(grad(loss(jax.checkpoint(f))))(X, W),
    "grad of scan": lambda f: jit(grad(loss(scanned(f))))(W),
    "grad of cond": lambda f: jit(grad(lambda x: jax.lax.cond(x[0, 0] > 0, loss(f), loss(jnp.dot), x, W)))(X),
    "vmap": lambda f: jit(vmap(f, (1, None, 0), 2))(jnp.moveaxis(XS, 0, 1), W, XS[:, 0, 0]),
    "nested vmap": lambda f: jit(vmap(vmap(f, (0, None)), (None, 0)))(XS, XS[:, :3]),
    "vmap of grad": lambda f: jit(vmap(grad(loss(f), 1), (0, None)))(XS, W),
    "grad of vmap": lambda f: jit(grad(loss(vmap(f, (0, None))), (0, 1)))(XS, W),
    "grad of vmap of jit": lambda f: grad(loss(vmap(jit(f), (None, 0))), (0, 1))(X, XS[:, :3]),
    "jacrev": lambda f: jit(jax.jacrev(f, 1))(X, W),
    "jvp": lambda f: jax.jvp(f, (X, W), (XS[0], W.T)),
    "jacfwd": lambda f: jit(jax.jacfwd(f))(X, W),
    "hessian": lambda f: jit(jax.hessian(loss(f), 1))(X, W),
    "grad of jvp": lambda f: jit(grad(lambda x: jax.jvp(loss(f), (x, W), (X, W))[1]))(X),
}


def assert_alike(found, expected, tolerance=2e-5):
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert_allclose(*(np.asarray(x).astype(np.complex128) for x in (a, b)), atol=tolerance * float(abs(b).max()))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", PAIRS)
def test_matches_jax(name, use):
    assert_alike(*map(USES[use], PAIRS[name]))


@pytest.mark.parametrize("use", ["grad of vmap", *map(thorough, ["vmap of grad", "grad of scan", "hessian"])])
def test_on_the_cpu(use):
    assert_alike(USES[use](layer.on("cpu")), USES[use](layer_in_jax))


def test_the_gradient_of_shared_weights_is_not_made_for_each_item():
    jaxpr = jax.make_jaxpr(grad(loss(vmap(layer, (0, None))), 1))(XS, W)
    assert [eqn.primitive.name for eqn in jaxpr.eqns].count("tkdsl") == 2
    assert (5, 3, 3) not in [result.aval.shape for eqn in jaxpr.eqns for result in eqn.outvars]


@pytest.mark.thorough
def test_integers_and_unused_results():
    kernel = tk.kernel(lambda x, rows: (x[rows], x.sum(), x.argmax()))
    rows = jnp.asarray([[0, 2, 0], [3, 3, -1]])
    found = jit(vmap(grad(lambda x, rows: kernel(x, rows)[0].sum()), (None, 0)))(X, rows)
    assert found[:, :, 0].tolist() == [[2, 0, 1, 0], [0, 0, 0, 3]]
    assert vmap(kernel, (None, 0), (0, None, None))(X, rows)[2] == X.argmax()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, thorough(jnp.float16), thorough(jnp.float8_e4m3fn)])
def test_narrow_gradients_keep_their_dtype(dtype):
    kernel, x = tk.kernel(lambda x: (x.astype(tk.float32) ** 2).sum()), X.astype(dtype)
    assert_alike(jit(vmap(grad(kernel)))(x), (2 * x.astype(jnp.float32)).astype(dtype), 0)


@pytest.mark.thorough
def test_complex_gradients_follow_jax():
    z = X + 1j * XS[0]

    def derivatives(f):
        return jax.vjp(f, z)[1](z[::-1]), jax.jvp(f, [z], [z[::-1]])

    assert_alike(derivatives(tk.kernel(lambda z: z * z + tk.abs(z))), derivatives(lambda z: z * z + abs(z)))


def test_a_linear_kernel_is_transposed():
    def uses(product):
        root = jax.custom_jvp(jnp.sqrt)
        root.defjvp(lambda xs, tangents: (root(*xs), product(*tangents, W)))
        return jax.linear_transpose(lambda x: product(x, W), X)(X), grad(loss(root))(abs(X))

    assert_alike(jit(lambda: uses(tk.kernel(lambda x, w: x @ w)))(), jit(lambda: uses(jnp.dot))())


def test_a_missing_gradient_is_an_error_only_if_it_is_needed():
    @tk.kernel
    def largest(x):
        out = tk.zeros(1)
        tk.atomic_max(out[tk.zeros(len(x), tk.int32)], x)
        return out[0]

    with pytest.raises(tk.CompileError, match=r"(?s)tk.atomic_max.*backward"):
        jax.eval_shape(grad(largest), X[0])
    assert_alike(
        jit(grad(lambda x: x.sum() * jax.lax.stop_gradient(largest(x))))(abs(X[0])), abs(X[0]).max() + 0 * X[0]
    )


@pytest.mark.thorough
def test_a_backward_may_be_a_kernel_and_a_counter_an_index():
    row = tk.kernel(lambda x, i: tk.stop_gradient(x[i] ** 2))
    row.backward(tk.kernel(lambda grads, outputs, x, i: tk.where(tk.arange(len(x))[:, None] == i, 2 * grads * x, 0)))

    def total(x):
        return jax.lax.fori_loop(1, 3, lambda i, total: total + row(x, i).sum(), 0.0)

    expected = 2 * jnp.asarray(XS).at[:, (0, 3)].set(0)
    assert_alike(jit(vmap(grad(total)))(XS), expected)
    assert_alike(jit(grad(lambda xs: vmap(total)(xs).sum()))(XS), expected)


def test_a_supplied_backward_gets_its_constants_and_is_checked():
    assert_alike(
        jit(grad(loss(functools.partial(supplied, slope=3))))(X, W), 3 * grad(loss(PAIRS["supplied"][1]))(X, W)
    )
    kernel = tk.kernel(lambda x: x * 2)
    kernel.backward(lambda grads, outputs, x: grads[0])
    with pytest.raises(tk.ArgumentError, match=r"gave \[3\] for `x`, which is \[4, 3\]"):
        jax.eval_shape(grad(loss(kernel)), X)
