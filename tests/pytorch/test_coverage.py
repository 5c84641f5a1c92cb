"""The ops that models use are all compiled, forward and backward, and mean what they mean in eager."""

import pytest
import torch
from pytorch.eager import Compiled, assert_like_eager, assert_trains_like_eager
from torch import randn, tensor
from torch.nn import functional as F

REPEATS = tensor([3, 0, 3, 1, 3])
ROWS = tensor([[0, 3, 3, 1], [2, 2, 2, 0], [1, 0, 4, 1]])


def with_ties():
    x = torch.randint(4, (3, 9)).float()
    x[0, 2] = x[0, 6] = torch.nan
    return x


def masked_store(x):
    y = x * 2
    y[x > 0] = 3
    y[1:, ::2] = x[:-1, ::2]
    return y


CASES = {
    "joining": lambda: (
        lambda x, y: (
            torch.cat([tensor([]), x, y.half(), x], 1),
            torch.stack(x.unbind(0)[1:], 1),
            x.repeat(2, 1, 2),
            x.roll((1, -2), (0, 1)),
            x.repeat_interleave(2, 0).tril(),
        ),
        randn(3, 5),
        randn(3, 2),
    ),
    "padding": lambda: (
        lambda x: (
            [F.pad(x, (2, 1, 0, 3), mode) for mode in ("constant", "reflect", "replicate", "circular")],
            [F.pad(x, (-1, 2, 1, -2), mode) for mode in ("constant", "reflect", "replicate")],
        ),
        randn(1, 2, 5, 6),
    ),
    "gathers": lambda: (
        lambda x, i, rows: (
            x[i - 4],
            x[rows[:, :1], rows],
            x.index_select(1, i),
            x.gather(1, rows),
            F.embedding(rows, x, padding_idx=2),
            F.embedding(rows, x, scale_grad_by_freq=True),
        ),
        randn(5, 6),
        REPEATS,
        ROWS,
    ),
    "repeated indices add up": lambda: (
        lambda x, y, i, rows: (
            x.index_add(0, i, y, alpha=2),
            x.index_put((i,), y, accumulate=True),
            x.scatter_add(1, rows, y[:3, :4]),
            [x.scatter_reduce(1, rows, y[:3, :4], how, include_self=False) for how in ("sum", "mean", "amax")],
        ),
        randn(5, 6),
        randn(5, 6),
        REPEATS,
        ROWS,
    ),
    "the last of repeated indices wins": lambda: (
        lambda x, y, i, rows: (
            x.index_copy(0, i, y),
            x.index_put((i - 5,), y),
            x.scatter(1, rows, y[:3, :4]),
            x.scatter(1, rows, 7.0),
        ),
        randn(5, 6),
        randn(5, 6),
        REPEATS,
        ROWS,
    ),
    "stores into parts": lambda: (masked_store, randn(4, 7)),
    "sorts": lambda: (
        lambda x, y: (x.sort(stable=True), x.argsort(stable=True, descending=True), y.topk(2), y.max(0), y.cummax(1)),
        with_ties(),
        randn(3, 9),
    ),
    "upsampling": lambda: (
        lambda x: [F.interpolate(x, (7, 8), mode=mode) for mode in ("nearest", "bilinear", "bicubic")],
        randn(1, 2, 3, 4),
    ),
    "adaptive pooling": lambda: (
        lambda x: (F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_avg_pool2d(x, (2, 16)), F.adaptive_max_pool2d(x, 3)),
        randn(2, 2, 7, 8),
    ),
    "division and powers": lambda: (
        lambda x, i: (
            (x % 0.7, x.fmod(-0.7), x.abs() ** 1.7, 2**x, x.abs() ** x, x.atan2(x.T), x.tan()),
            (i // -2, i.div(i * 2 - 3, rounding_mode="trunc"), (-i).fmod(3), (i - 2) ** (i - 3), i << 2, x.int()),
        ),
        randn(5, 5) * 2,
        REPEATS,
    ),
    "losses": lambda: (
        lambda x, rows: (
            F.cross_entropy(x, rows, ignore_index=2),
            F.cross_entropy(x[..., 0], rows[:, 0], x[0, :, 0].detach().abs(), reduction="none"),
            F.nll_loss(x[0, :, 0], rows[0, 1]),
            F.binary_cross_entropy(x.sigmoid(), x.detach().cos().abs()),
        ),
        randn(3, 5, 4),
        ROWS,
    ),
    "float64": lambda: (lambda x: (F.gelu(x), F.layer_norm(x, (5,)), x.softmax(0), x.std(1)), randn(3, 5).double()),
}


def sample(*names):
    return [name if name in names else pytest.param(name, marks=pytest.mark.thorough) for name in CASES]


@pytest.mark.parametrize("name", sample("the last of repeated indices wins"))
def test_inference(name):
    assert not assert_like_eager(*CASES[name]()).left


@pytest.mark.parametrize("name", sample())
def test_training(name):
    assert not assert_trains_like_eager(*CASES[name]()).left


@pytest.mark.parametrize("name", sample())
def test_dynamic_shapes(name):
    assert not assert_trains_like_eager(*CASES[name](), dynamic=True).left


BAD_INDICES = {
    "index": (lambda x, i: x[i], 4),
    "index_select": (lambda x, i: x.index_select(0, i), -1),
    "embedding": (lambda x, i: F.embedding(i, x), -1),
    "gather": (lambda x, i: x.gather(0, i[:, None]), -1),
    "index_copy": (lambda x, i: x.index_copy(0, i, x[:2]), -1),
    "index_put": (lambda x, i: x.index_put((i,), x[:2]), -5),
    "scatter_add": (lambda x, i: x.scatter_add(0, i[:, None], x), 4),
    "division": (lambda x, i: x.long()[:2, 0] // i, 0),
}


@pytest.mark.parametrize("name", BAD_INDICES)
@pytest.mark.sampled(2)
def test_a_bad_index_raises_what_it_does_in_eager(name):
    (function, bad), x = BAD_INDICES[name], randn(4, 3)
    compiled = assert_like_eager(function, x, tensor([1, 2]))
    with pytest.raises((IndexError, RuntimeError)) as eager:
        function(x, tensor([1, bad]))
    with pytest.raises(eager.type):
        compiled(x, tensor([1, bad]))
    assert not assert_like_eager(function, x, tensor([3, 1]), compiled=compiled).left


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_seed_gives_eagers_dropout(dynamic):
    def program(x):
        y = F.dropout(x.sin(), 0.3) + torch.rand_like(x.cos())
        return F.dropout(y.mT * 2, 0.6).exp(), F.dropout1d(y, 0.5)

    compiled = assert_trains_like_eager(program, randn(3, 6, 7), dynamic=dynamic)
    reasons = {why for report in compiled.reports for _, why in report.left}
    assert reasons == {"random numbers are torch's own", "it only allocates"}


def test_the_report_tells_when_the_language_cannot_say_an_op():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = Compiled(lambda x: (x * 2)[x > 0])
        compiled(randn(5))
    assert {why for _, why in compiled.reports[0].left} == {"the language cannot say a size that depends on data"}


@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_group_norm_with_channels_last_is_compiled(trains):
    x = (randn(2, 6, 5, 7) + 30 + randn(6, 1, 1)).to(memory_format=torch.channels_last)
    check = assert_trains_like_eager if trains else assert_like_eager
    compiled = check(lambda x, *rest: F.group_norm(x, 2, *rest), x, randn(6), randn(6), tolerance=1e-3, dynamic=trains)
    assert not compiled.left


@pytest.mark.parametrize("is_aligned", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.thorough
def test_grid_sample(mode, padding, is_aligned):
    x, grid = randn(2, 3, 5, 7), randn(2, 4, 9, 2)
    if mode != "bicubic" and padding != "reflection":
        grid[0, 0, :4, 0] = tensor([torch.nan, torch.inf, -torch.inf, 1e20])
    assert not assert_like_eager(lambda x, grid: F.grid_sample(x, grid, mode, padding, is_aligned), x, grid).left


def test_a_large_pad_with_nothing_to_fuse_is_priced_as_faster_in_torch():
    compiled = assert_like_eager(lambda x: F.pad(x, (2, 2, 2, 2), "reflect"), randn(8, 64, 128, 128))
    assert "reflection_pad2d: torch is predicted to take" in str(compiled.reports[0])
