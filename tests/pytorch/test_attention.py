"""`scaled_dot_product_attention` and `flex_attention` under the back end."""

import pytest
import torch
from pytorch.eager import Compiled, assert_like_eager, assert_trains_like_eager
from torch import randn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.nn.attention import flex_attention as flex
from torch.testing import assert_close

from tkdsl.backends.cpu.backend import Cpu
from tkdsl.torch.backend.rewriting import rewrite

aten = torch.ops.aten
thorough = pytest.mark.thorough
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse")


def heads(queries=20, keys=20, groups=1, dtype=torch.float32):
    shapes = (2, queries, 2 * groups, 16), (2, keys, 2, 16), (2, keys, 2, 16)
    return [randn(shape).to(dtype).transpose(1, 2) for shape in shapes]


def hides_a_row():
    mask = randn(2, 1, 20, 20) > 0
    mask[1, :, 3] = False
    return mask


SDPA = {
    "causal, grouped": lambda: (heads(groups=3), None, {"is_causal": True, "enable_gqa": True}),
    "causal, with more keys": lambda: (heads(keys=33), None, {"is_causal": True, "scale": 0.3}),
    "a row that sees nothing": lambda: (heads(), hides_a_row(), {}),
    "a bias": lambda: (heads(), randn(20, 20), {}),
    "decoding, grouped": lambda: (heads(1, groups=3), randn(2, 6, 1, 20), {"enable_gqa": True}),
}


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=thorough)])
@pytest.mark.parametrize("name", ["causal, grouped", *(pytest.param(name, marks=thorough) for name in list(SDPA)[1:])])
def test_sdpa(name, dynamic):
    inputs, mask, options = SDPA[name]()

    def attention(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask, **options)

    assert not assert_trains_like_eager(attention, *inputs, dynamic=dynamic).left


@thorough
def test_sdpa_under_autocast():
    def attention(q, k, v):
        with torch.autocast("cpu"):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    assert not assert_trains_like_eager(attention, *heads(), tolerance=4 * torch.finfo(torch.bfloat16).eps).left


@thorough
def test_sdpa_drops_what_eager_drops():
    compiled = assert_trains_like_eager(lambda *x: F.scaled_dot_product_attention(*x, dropout_p=0.4), *heads())
    assert compiled.left == {"empty_permuted", "bernoulli_"}


def flash(grad, q, k, v):
    out, saved, *lengths, seed, offset, _ = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)
    state = seed, offset
    return out, aten._scaled_dot_product_flash_attention_backward(
        grad, q, k, v, out, saved, *lengths, 0.0, True, *state
    )


def efficient(grad, q, k, v):
    out, *saved = aten._scaled_dot_product_efficient_attention(q, k, v, None, True)
    wanted = [True, True, True, False]
    return out, aten._scaled_dot_product_efficient_attention_backward(grad, q, k, v, None, out, *saved, 0.0, wanted)[:3]


def cudnn(grad, q, k, v):
    out, saved, *lengths, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True)
    rest = seed, offset, None, *lengths, 0.0, False
    return out, aten._scaled_dot_product_cudnn_attention_backward(grad, q, k, v, out, saved, *rest)


@thorough
@pytest.mark.parametrize("both_passes", [flash, efficient, cudnn])
def test_a_gpus_kernels_compile_with_no_cliff(both_passes):
    with FakeTensorMode():
        inputs = [torch.empty(4, 16, 1000, 64, device="cuda", dtype=torch.float16) for _ in range(4)]
        _, report = rewrite(make_fx(both_passes)(*inputs).graph)
    assert not report.left and not any(kernel.failure or kernel.warnings for kernel in report.kernels)
    assert all("wgmma" in kernel.compile(arch="sm_90a").source for kernel in report.kernels)


def test_large_attention_in_float32_is_priced_as_faster_in_torch_on_a_gpu():
    with FakeTensorMode():
        inputs = [torch.empty(4, 16, 4096, 64, device="cuda") for _ in range(4)]
        _, report = rewrite(make_fx(efficient)(*inputs).graph)
    assert not report.kernels
    assert sum(why.startswith("torch is predicted") for _, why in report.left) == 2


@thorough
def test_sdpa_trains_in_linear_memory(monkeypatch):
    built, build = [], Cpu.graph_step
    monkeypatch.setattr(Cpu, "graph_step", lambda *args: built.append(build(*args)) or built[-1])
    q, k, v = (x.requires_grad_() for x in heads(2048, 2048))
    torch.compile(F.scaled_dot_product_attention, backend="tkdsl")(q, k, v, is_causal=True).sum().backward()
    assert len(built) == 2 and all(step.temporary_bytes < 16 * q.nbytes for step in built)


def flex_case(name):
    """The inputs, the tensors that the score function captures, a maker of that function, and a mask function."""
    document = torch.arange(20) // 7
    return {
        "alibi, causal, grouped": (
            [*heads(groups=2), randn(4)],
            lambda slopes: lambda s, b, h, i, j: s + slopes[h] * (j - i),
            lambda b, h, i, j: i >= j,
        ),
        "soft cap, no mask": (heads(keys=33), lambda: lambda s, b, h, i, j: 2 * torch.tanh(s / 2), None),
        "a table of biases, within documents": (
            [*heads(), randn(2, 40)],
            lambda table: lambda s, b, h, i, j: s * 0.5 + table[h, i - j],
            lambda b, h, i, j: (document[i] == document[j]) & (i != 3),
        ),
    }[name]


def flex_program(name, **options):
    inputs, score_mod, mask_mod = flex_case(name)
    mask = mask_mod and flex.create_block_mask(mask_mod, None, None, 20, 20, "cpu", BLOCK_SIZE=8)

    def attention(q, k, v, *captured):
        out, lse = flex.flex_attention(q, k, v, score_mod(*captured), mask, enable_gqa=True, return_lse=True)
        return out, lse.clamp(min=-100)

    return attention, *inputs


FLEX = ["alibi, causal, grouped", "soft cap, no mask", "a table of biases, within documents"]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=thorough)])
@pytest.mark.parametrize("name", [FLEX[0], *(pytest.param(name, marks=thorough) for name in FLEX[1:])])
def test_flex_attention(name, dynamic):
    assert not assert_like_eager(*flex_program(name), dynamic=dynamic).left


@thorough
@pytest.mark.parametrize("name", FLEX)
def test_the_gradient_of_flex_attention(name, monkeypatch):
    """Torch allows it only on a GPU, but can trace and run it on the host."""
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)
    assert not assert_trains_like_eager(*flex_program(name)).left


@thorough
def test_flex_attention_sees_only_the_listed_blocks():
    """As under Inductor. Without a mask function, eager would ignore the lists."""
    counts, columns = torch.tensor([[[1, 2]]]).int(), torch.tensor([[[[1, 0], [1, 0]]]]).int()
    mask, inputs = flex.BlockMask.from_kv_blocks(counts, columns, BLOCK_SIZE=10), heads()
    visible = (torch.arange(20)[:, None] >= 10) | (torch.arange(20) >= 10)
    found = torch.compile(flex.flex_attention, backend="tkdsl")(*inputs, block_mask=mask)
    assert_close(found, F.scaled_dot_product_attention(*inputs, visible))


@thorough
def test_a_score_function_may_capture_a_float_that_changes():
    def program(q, cap):
        return flex.flex_attention(q, q, q, lambda score, b, h, i, j: (score / cap).tanh() * (cap + 1))

    compiled = Compiled(program)
    for cap in (1.5, 2.5, 0.5):
        assert_like_eager(program, randn(1, 2, 9, 16), cap, compiled=compiled)
    assert "flex_attention" not in str(compiled.left)
