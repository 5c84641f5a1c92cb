"""Plain Triton kernels for the examples, each tuned over a few usual tile shapes. Arrays are float16."""

import torch
import triton
import triton.language as tl


def _tuned(key, *shapes):
    configs = [triton.Config(tiles, num_warps=warps, num_stages=stages) for tiles, warps, stages in shapes]
    return triton.autotune(configs[:1] if triton.knobs.runtime.interpret else configs, key, warmup=5, rep=20)


@_tuned(
    ["M", "N", "K", "a_k", "b_k"],
    ({"BM": 128, "BN": 256, "BK": 64}, 8, 3),
    ({"BM": 128, "BN": 128, "BK": 64}, 4, 4),
)
@triton.jit
def _matmul(a, b, bias, out, M, N, K, a_m, a_k, b_k, b_n, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    group, within = tl.program_id(0) // (8 * tl.cdiv(N, BN)), tl.program_id(0) % (8 * tl.cdiv(N, BN))
    height = tl.minimum(tl.cdiv(M, BM) - 8 * group, 8)  # neighbouring blocks share operands in L2
    m = (8 * group + within % height) * BM + tl.arange(0, BM)
    n = within // height * BN + tl.arange(0, BN)
    acc = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        left = tl.load(a + m[:, None] * a_m + k[None, :] * a_k, (m[:, None] < M) & (k[None, :] < K), 0.0)
        right = tl.load(b + k[:, None] * b_k + n[None, :] * b_n, (k[:, None] < K) & (n[None, :] < N), 0.0)
        acc = tl.dot(left, right, acc)
    acc = tl.maximum(acc + tl.load(bias + n, n < N)[None, :], 0.0)
    tl.store(out + m[:, None] * N + n[None, :], acc.to(tl.float16), (m[:, None] < M) & (n[None, :] < N))


def matmul(a, b, bias, *, activation):
    (M, K), N = a.shape, b.shape[1]
    out = a.new_empty((M, N))
    launch = _matmul[lambda tiles: (triton.cdiv(M, tiles["BM"]) * triton.cdiv(N, tiles["BN"]),)]
    launch(a, b, bias, out, M, N, K, *a.stride(), *b.stride())
    return out


@triton.jit
def _softmax(x, out, N, BN: tl.constexpr):
    n = tl.arange(0, BN)
    row = tl.load(x + tl.program_id(0) * N + n, n < N, -float("inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row))
    tl.store(out + tl.program_id(0) * N + n, (weights / tl.sum(weights)).to(tl.float16), n < N)


def softmax(x):
    out = torch.empty_like(x)
    _softmax[(len(x),)](x, out, x.shape[1], triton.next_power_of_2(x.shape[1]), num_warps=8)
    return out


@triton.jit
def _layer_norm(x, weight, bias, out, N, BN: tl.constexpr):
    n = tl.arange(0, BN)
    row = tl.load(x + tl.program_id(0) * N + n, n < N, 0.0).to(tl.float32)
    centred = tl.where(n < N, row - tl.sum(row) / N, 0.0)
    scaled = centred * tl.rsqrt(tl.sum(centred * centred) / N + 1e-5)
    result = scaled * tl.load(weight + n, n < N) + tl.load(bias + n, n < N)
    tl.store(out + tl.program_id(0) * N + n, result.to(tl.float16), n < N)


def layer_norm(x, weight, bias):
    out = torch.empty_like(x)
    _layer_norm[(len(x),)](x, weight, bias, out, x.shape[1], triton.next_power_of_2(x.shape[1]), num_warps=8)
    return out


@triton.jit
def _attend(state, queries, k, v, m, first, last, N, D, scale, BN: tl.constexpr, MASK: tl.constexpr):
    """MASK is 0 for whole tiles, 1 for ragged ones and 2 for causal ones."""
    acc, top, total = state
    d = tl.arange(0, queries.shape[1])
    for start in range(first, last, BN):
        n = start + tl.arange(0, BN)
        places, inside = n[:, None] * D + d[None, :], (n[:, None] < N) & (d[None, :] < D)
        scores = tl.dot(queries, tl.load(k + places, inside, 0.0).T)
        if MASK == 2:
            scores = tl.where(m[:, None] >= n[None, :], scores, -float("inf"))
        elif MASK == 1:
            scores = tl.where(n[None, :] < N, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, shrink = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
        acc = tl.dot(weights.to(tl.float16), tl.load(v + places, inside, 0.0), acc * shrink[:, None])
        top, total = new_top, total * shrink + tl.sum(weights, 1)
    return acc, top, total


@_tuned(["N", "D", "CAUSAL"], ({"BM": 128, "BN": 64}, 8, 2), ({"BM": 128, "BN": 128}, 8, 3))
@triton.jit
def _attention(q, k, v, out, N, D, scale, CAUSAL: tl.constexpr, BD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    head, start = tl.program_id(1).to(tl.int64) * N * D, tl.program_id(0) * BM
    m, d = start + tl.arange(0, BM), tl.arange(0, BD)
    places, inside = head + m[:, None] * D + d[None, :], (m[:, None] < N) & (d[None, :] < D)
    queries = tl.load(q + places, inside, 0.0)
    state = tl.zeros((BM, BD), tl.float32), tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    whole, stop = (start, start + BM) if CAUSAL else (N // BN * BN, N)
    state = _attend(state, queries, k + head, v + head, m, 0, whole, N, D, scale, BN, 0)
    acc, _, total = _attend(state, queries, k + head, v + head, m, whole, stop, N, D, scale, BN, 2 if CAUSAL else 1)
    tl.store(out + places, (acc / total[:, None]).to(tl.float16), inside)


def attention(q, k, v, *, causal):
    B, H, N, D = q.shape
    out, log2_e = torch.empty_like(q), 1.4426950408889634
    launch = _attention[lambda tiles: (triton.cdiv(N, tiles["BM"]), B * H)]
    launch(q, k, v, out, N, D, log2_e * D**-0.5, causal, triton.next_power_of_2(D))
    return out
