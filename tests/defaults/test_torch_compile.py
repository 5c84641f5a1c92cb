"""`torch.compile(backend="tkdsl")` gives eager's answer, or raises where eager raises."""

from math import inf, nan

import pytest
from support import require, thorough

torch = require("torch")

from pytorch.eager import Compiled, assert_like_eager  # noqa: E402

F = torch.nn.functional


@pytest.fixture(autouse=True)
def fresh_torch():
    torch.manual_seed(0)
    torch.compiler.reset()


def assert_identical(function, *args):
    """Bit for bit, but for the payloads of NaNs."""
    compiled = Compiled(function)
    for i, (ours, theirs) in enumerate(zip(compiled(*args), function(*args), strict=True)):
        assert (i, ours.dtype, str(ours.tolist())) == (i, theirs.dtype, str(theirs.tolist()))
    assert compiled.kernels


@pytest.mark.parametrize(
    "program",
    [
        lambda x, i: (x * 2)[:, i:].sum(-1),
        thorough(lambda x, i: (x * 2)[:, :i].sum(-1)),
        thorough(lambda x, i: (x * 2)[:, 1] + torch.arange(i, i + 4)),
        thorough(lambda x, i: (x * 2)[:, i - 1 : 8 : 2].exp()),
        thorough(lambda x, i: (x * 2).tril(i).clamp(min=i) + torch.full((10,), i)),
        thorough(lambda x, i: x.to(torch.int64).to(torch.uint8).add(i * 100, alpha=3) > i),
    ],
    ids=["start", "stop", "arange", "stepped", "scalar", "wrapping"],
)
def test_integers_that_change_and_may_be_negative(program):
    compiled, x = Compiled(program), torch.randn(4, 10)
    for i in (-1, -2, -3, 2, 3, -20):
        assert_like_eager(program, x, i, compiled=compiled)
    assert len(compiled.reports) < 6 and all(report.kernels for report in compiled.reports)


HALF, BYTES = torch.ones(3).half(), torch.tensor([0, 100, 255], dtype=torch.uint8)
PROBABILITIES = torch.tensor([0, 0.3, 1])
REFUSED = {
    "labels outside 0 to 1": (lambda y: F.binary_cross_entropy(torch.full_like(y, 0.3), y), PROBABILITIES * 2),
    "logits for probabilities": (lambda x: F.binary_cross_entropy(x - 1, x), PROBABILITIES.clone().requires_grad_()),
    "NaN for a probability": (lambda x: F.binary_cross_entropy(x / x, x, reduction="none"), PROBABILITIES),
    "a class too large": (lambda x: F.one_hot(x.long(), 255) * 2, BYTES),
    "a negative class": (lambda x: F.one_hot(x.long() - 1, num_classes=256), BYTES),
    "a negative label": (lambda x: F.nll_loss(x.float().expand(3, 3), -x.long()), HALF),
    "labels of int32": (lambda x: F.nll_loss(x.float().expand(3, 3), x.int()), HALF),
    "a bound that does not fit": (lambda x: x.clamp(max=300) + 1, BYTES),
    "a fill that does not fit": (lambda x: x.masked_fill(x > 0, -1e9).softmax(-1), HALF),
    "a constant that does not fit": (lambda x: torch.full((3,), 300, dtype=x.dtype) + x, BYTES),
    "an alpha that does not fit": (lambda x: x.add(x, alpha=1e5) * 2, HALF),
    "a slope that does not fit": (lambda x: F.leaky_relu(x.float(), 1e39), HALF),
    "an out of another dtype": (lambda x: torch.aminmax(x[None], dim=0, out=(x + 1, x.double())), HALF),
    "a negative lambda": (lambda x: F.softshrink(x, -1), HALF),
    "a shrink of integers": (lambda x: F.hardshrink(x), BYTES),
    "a softmax of integers": (lambda x: x.softmax(0), BYTES),
    "a relu of booleans": (lambda x: (x > 0).relu(), BYTES),
    "a norm with mixed dtypes": (lambda x: F.layer_norm(x.float(), (3,), x, x), HALF),
    "a sum of wide unsigned integers": (lambda x: x.to(torch.uint32) + 1, BYTES),
}


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.sampled(10)
def test_what_eager_refuses(name):
    program, x = REFUSED[name]
    with pytest.raises((RuntimeError, IndexError)):
        program(x)
    with pytest.raises((RuntimeError, IndexError)):
        torch.compile(program, backend="tkdsl")(x)


def test_an_out_that_fits_is_fused():
    assert assert_like_eager(lambda x, mask: torch.lt(x.sin(), 0, out=mask), torch.randn(9), torch.ones(9) > 0).kernels


def test_a_bound_that_stops_fitting():
    compiled = Compiled(program := lambda x, n: x.clamp(max=n) + 1)
    for n in (5, 7, 200):
        assert_like_eager(program, BYTES, n, compiled=compiled)
    with pytest.raises(RuntimeError, match="overflow"):
        compiled(BYTES, 300)


def test_data_is_checked_in_every_call():
    compiled = assert_like_eager(program := lambda x, y: F.binary_cross_entropy(x, y), PROBABILITIES, PROBABILITIES)
    assert compiled.left <= {"_assert_async"}
    with pytest.raises(RuntimeError, match="target should be between 0 and 1"):
        compiled(PROBABILITIES, -PROBABILITIES)
    assert_like_eager(program, PROBABILITIES / 2, PROBABILITIES, compiled=compiled)


def test_scalars_wrap_and_round_as_in_eager():
    def program(u, h, i):
        wrapped = u < 300, u == 356, u > -1, u + 300, u * -3, u.clamp(min=-1), 300 - u, u.add(200, alpha=200)
        rounded = h == 0.1, h < 1e9, h + 70000.0, h * 65536.0, h / 1e-6, h + i, torch.where(h > 0, 0.1, h)
        return *wrapped, *rounded, i > 16777216.0, i < 2**40, i * 0.1, i / 3

    halves = torch.tensor([0.1, -60000, inf, 1e-3]).half()
    assert_identical(program, BYTES, halves, torch.tensor([3, 70000, 16777217, -7], dtype=torch.int32))


def test_signs_of_zero():
    def program(x):
        bounded = x.relu(), x.clamp(0, 1), x.clamp(-1, 0), F.relu6(x)
        summed = x.sum(1), x.mean(1), x.cumsum(1), F.avg_pool1d(x[None], 2), F.max_pool1d(x[None], 2)
        return *bounded, *summed, x - (-0.0), x + 0, 0 - x, -x, x.sign()

    assert_identical(program, torch.tensor([[-0.0, -0.0], [0.0, -0.0], [-0.0, 0.0], [nan, -1]]))


def test_floats_that_no_integer_holds():
    assert_identical(lambda x: ((x * 2).long() + 0, x.sum(0, dtype=torch.int64)), torch.tensor([nan, inf, -1e30, -2.7]))


@pytest.mark.parametrize("spread", [1e30, thorough(1e18), thorough(1e-30)])
def test_spreads_of_very_large_or_small_numbers(spread):
    def program(x):
        return x.std(-1), x.std(0), x.var(-1), *torch.std_mean(x, -1), x.bfloat16().std(), x.norm(dim=-1)

    x, compiled = torch.randn(4, 1000) * spread, Compiled(program)
    torch.testing.assert_close(compiled(x), program(x), rtol=1e-4, atol=0)
    assert not compiled.left


@pytest.mark.parametrize("dynamic", [False, thorough(True)])
def test_spreads_far_from_zero_and_after_other_ops(dynamic):
    def program(x, w):
        return x.var(1), x.var(), x[:, :1].var(1), (x @ w).var(0), ((x - 1e4).softmax(1) * 100).std(1, keepdim=True)

    x = 1e4 + torch.randn(5, 300) / 100
    x[0, 0], x[1] = 0, 1234.567
    compiled, w = Compiled(program, dynamic=dynamic), torch.eye(300, 7)
    torch.testing.assert_close(compiled(x, w), program(x, w), rtol=1e-4, atol=1e-7, equal_nan=True)


def test_running_totals_have_eagers_range_and_digits():
    x = torch.tensor([[1e30, 1e30, 1e-30, 0], [1e8, 1, -1e8, 2], [3e38, 3e38, -3e38, 0]])
    compiled = Compiled(program := lambda x: (x.cumsum(1), x.cumprod(1)))
    torch.testing.assert_close(compiled(x), program(x), rtol=1e-6, atol=0)


@pytest.mark.parametrize("scale", ["alpha", thorough("beta")])
def test_what_is_scaled_by_zero_is_read_only_if_eager_reads_it(scale):
    def program(bias, a, b):
        zero = {scale: 0}
        products = torch.addmm(bias, a, b, **zero), torch.baddbmm(bias, a[None], b[None], **zero)
        return [x.relu() for x in (*products, torch.addmv(bias, a, b[0], **zero), torch.addr(a, bias, b[0], **zero))]

    ones, nans = torch.ones(4, 4), torch.full((4, 4), nan)
    assert_like_eager(program, ones[0], nans, ones)
    assert_like_eager(program, nans[0], ones, ones)


def test_composite_ops_have_eagers_strides():
    def program(x):
        return x.softmax(1), F.layer_norm(x, (3,)), F.gelu(x), x.tril(), x.masked_fill(x > 0, 1), F.glu(x, 1), x.std(1)

    assert_like_eager(program, torch.randn(3, 4, 5).permute(2, 1, 0))


def test_equal_results_do_not_share_memory_in_training():
    x = torch.randn(5, requires_grad=True)
    results = Compiled(lambda x: (x.exp(), x.exp(), x * 1, x.clone(), x + 0))(x)
    assert len({item.data_ptr() for item in (x, *results)}) == 6


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_gives_zero_for_a_row_whose_scores_are_all_minus_infinity(is_causal):
    q, k, v = torch.rand(3, 1, 2, 8, 16) + 0.1
    q[0, 0, 3] = -inf
    compiled = assert_like_eager(lambda *x: F.scaled_dot_product_attention(*x, is_causal=is_causal), q, k, v)
    assert len(compiled.kernels) == 1 and not compiled.left


@pytest.mark.parametrize(("scale", "is_tracked"), [(1, True), (1e18, True), (1e20, False)])
def test_batch_norm_of_large_strided_inputs(scale, is_tracked):
    def norm(x, weight, bias, mean, variance):
        return F.batch_norm(x.transpose(1, 2), mean, variance, weight, bias, training=True)

    running = torch.rand(2, 6).unbind() if is_tracked else (None, None)
    compiled = assert_like_eager(norm, torch.randn(8, 100, 6) * scale, torch.randn(6), torch.randn(6), *running)
    assert compiled.kernels
