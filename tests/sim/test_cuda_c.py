"""Ordinary CUDA C, in whatever spellings NVRTC chooses, against NumPy."""

import math

import ml_dtypes
import numpy as np
import pytest
from sim.cuda_c import compile_ptx
from sim.ptx_text import aligned
from support import thorough

from tkdsl.backends import sim
from tkdsl.errors import BackendError, DeadlockError

THREADS = np.arange(256)
LANES = THREADS % 32


def launch(source, *args, threads=256, grid=1, options=()):
    sim.launch(compile_ptx(source, *options), "k", (grid,), (threads,), args)


def tabulate(ctype, expressions, x, prelude="", options=()):
    """Evaluate each expression of `x`, the thread's own element, and `t`, its index."""
    stores = "".join(f"out[{256 * row} + t] = {expression};" for row, expression in enumerate(expressions))
    out = np.zeros((len(expressions), 256), x.dtype)
    body = f"int t = threadIdx.x; {ctype} x = in[t]; {stores}"
    launch(f"{prelude}\nKERNEL k(const {ctype}* in, {ctype}* out) {{ {body} }}", x, out, options=options)
    return dict(zip(expressions, out))


@pytest.mark.parametrize(("ctype", "dtype"), [("float", "f4"), ("double", "f8")])
def test_libdevice_meets_its_documented_accuracy(ctype, dtype):
    # Huge arguments take the slow paths: tables, local arrays and calls.
    x = (np.random.default_rng(0).standard_normal(256) * np.tile([1, 0.01, 30, 1e9], 64)).astype(dtype)
    wide = x.astype(np.longdouble)
    with np.errstate(all="ignore"):
        cases = {
            "sin(x)": (np.sin(wide), 2),
            "cos(x)": (np.cos(wide), 2),
            "tanh(x)": (np.tanh(wide), 2),
            "exp(x)": (np.exp(wide), 2),
            "expm1(x)": (np.expm1(wide), 1),
            "log(fabs(x))": (np.log(abs(wide)), 1),
            "log1p(fabs(x))": (np.log1p(abs(wide)), 1),
            "erf(x)": (np.vectorize(math.erf)(x.astype(float)), 2),
            f"pow(fabs(x), ({ctype})1.75)": (abs(wide) ** 1.75, 4),
            "rsqrt(fabs(x))": (abs(wide) ** -0.5, 2),
            f"fmod(x, ({ctype})3)": (np.fmod(wide, 3), 0),
            "round(x)": (np.trunc(wide + np.copysign(0.5, wide)), 0),
            "1 / x": (1 / x, 0),
        }
        for expression, got in tabulate(ctype, cases, x).items():
            want, units = cases[expression]
            np.testing.assert_array_max_ulp(got, want.astype(dtype), units)


@pytest.mark.parametrize(("ctype", "dtype"), [("__half", np.float16), ("__nv_bfloat16", ml_dtypes.bfloat16)])
def test_half_precision_headers(ctype, dtype):
    x = np.random.default_rng(0).uniform(0.1, 4, 256).astype(dtype)
    wide, other = x.astype(float), x[::-1].astype(float)
    cases = {
        "x * in[255 - t]": wide * other,
        "x / in[255 - t]": wide / other,
        "__hfma(x, x, -x)": wide * wide - wide,
        "__hmax_nan(x, in[255 - t])": np.maximum(wide, other),
        "x < in[255 - t] ? hsqrt(x) : hfloor(x)": np.where(wide < other, np.sqrt(wide), np.floor(wide)),
        f"__high2float(__hmul2({ctype}2(x, x), {ctype}2(x, in[255 - t])))": wide * other,
        "(float)__nv_fp8_e4m3(x)": x.astype(ml_dtypes.float8_e4m3fn),
        "(int)x": np.trunc(wide),
    }
    for expression, got in tabulate(ctype, cases, x, "#include <cuda_fp8.h>").items():
        np.testing.assert_array_equal(got.astype(float), cases[expression].astype(dtype).astype(float), expression)


def test_warp_exchanges():
    x = np.random.default_rng(0).integers(-999, 999, 256, "i4")
    by_warp, bit = x.reshape(8, 32), 1 << LANES
    cases = {
        "__shfl_sync(~0u, x, 5, 8)": x[THREADS // 8 * 8 + 5],
        "__shfl_xor_sync(~0u, x, 9)": x[THREADS ^ 9],
        "__shfl_up_sync(~0u, x, 3, 16)": x[THREADS - 3 * (THREADS % 16 >= 3)],
        "__shfl_down_sync(~0u, x, 3)": x[THREADS + 3 * (LANES < 29)],
        "t % 32 < 8 ? __shfl_sync(0xff, x, 2) : 0": np.where(LANES < 8, x[THREADS - LANES + 2], 0),
        "__ballot_sync(~0u, x > 0)": ((x > 0) * bit).reshape(8, 32).sum(1).repeat(32),
        "__any_sync(~0u, x > 960)": (by_warp > 960).any(1).repeat(32),
        "__all_sync(~0u, x < 960)": (by_warp < 960).all(1).repeat(32),
        "__reduce_add_sync(~0u, x)": by_warp.sum(1).repeat(32),
        "__reduce_max_sync(t % 32 < 16 ? 0xffff : ~0xffff, x)": x.reshape(16, 16).max(1).repeat(16),
        "__match_any_sync(~0u, t / 4)": 15 << LANES // 4 * 4,
        "elected()": LANES == 0,
        "__syncthreads_count(x > 0)": np.full(256, (x > 0).sum()),
        "__syncthreads_and(x > -999) + 2 * __syncthreads_or(t == 200)": np.full(256, 2 + (x > -999).all()),
    }
    for expression, got in tabulate("int", cases, x).items():
        np.testing.assert_array_equal(got, cases[expression].astype("i4"), expression)


@pytest.mark.parametrize("options", [(), ("-G",)], ids=["optimised", "debug"])
def test_divergent_loops_calls_tables_and_local_arrays(options):
    prelude = """
    __constant__ short primes[4] = {2, 3, 5, -7};
    __device__ long long squares[3] = {1, 4, 9};
    __device__ __noinline__ int2 collatz(int n) {
      int steps = 0, top = n;
      for (; n > 1; ++steps) top = max(top, n = n % 2 ? 3 * n + 1 : n / 2);
      return {steps, top};
    }
    __device__ __noinline__ int through_pointer(const int* p, int i) { return p[i]; }
    DEVICE int scratch(int x) {
      int a[9];
      for (int i = 0; i < 9; ++i) a[i * 4 % 9] = x + i;
      return through_pointer(a, x % 9);
    }
    DEVICE int from_shared(int t) {
      __shared__ int staged[256];
      staged[t] = t * t;
      __syncthreads();
      return through_pointer(staged, 255 - t);
    }"""

    def collatz(n):
        return [n] if n <= 1 else [n, *collatz(3 * n + 1 if n % 2 else n // 2)]

    x = THREADS.astype("i4") % 50
    cases = {
        "collatz(x).x": [len(collatz(n)) - 1 for n in x],
        "t % 3 ? collatz(x).y : -collatz(7).y": np.where(THREADS % 3, [max(collatz(n)) for n in x], -52),
        "primes[x % 4] * squares[x % 3]": np.array([2, 3, 5, -7])[x % 4] * (x % 3 + 1) ** 2,
        "scratch(x)": x + x % 9 * 7 % 9,
        "from_shared(t)": (255 - THREADS) ** 2,
        "through_pointer(in, 255 - t)": x[::-1],
    }
    for expression, got in tabulate("int", cases, x, prelude, options).items():
        np.testing.assert_array_equal(got, cases[expression], expression)


def test_atomics_accumulate_over_threads_and_blocks():
    source = """#include <cuda_fp16.h>
    KERNEL k(const int* keys, int* counts, float* sums, __half2* halves, long long* top, int* tickets, u32* wheel) {
      __shared__ int local[8];
      int t = threadIdx.x, i = blockIdx.x * 256 + t, key = keys[i];
      if (t < 8) local[t] = 0;
      __syncthreads();
      atomicAdd(&local[key], 1);
      __syncthreads();
      if (t < 8) atomicAdd(&counts[t], local[t]);
      atomicAdd(&sums[key], i);
      atomicAdd(&halves[key], __half2(1, -2));
      atomicMax(&top[key], -i);
      tickets[i] = atomicAdd(&counts[8], 1);
      atomicInc(wheel, 9);
      for (int seen = counts[9], old; t % 64 == 0 && (old = atomicCAS(&counts[9], seen, seen + 2)) != seen;) seen = old;
    }"""
    keys = np.random.default_rng(0).integers(0, 8, 512, "i4")
    counts, sums, halves = np.zeros(10, "i4"), np.zeros(8, "f4"), np.zeros((8, 2), "f2")
    top, tickets, wheel = np.full(8, -999), np.zeros(512, "i4"), np.zeros(1, "u4")
    launch(source, keys, counts, sums, halves, top, tickets, wheel, grid=2)
    assert counts.tolist() == [*np.bincount(keys), 512, 16]
    assert sums.tolist() == np.bincount(keys, np.arange(512)).tolist()
    assert halves.tolist() == np.outer(counts[:8], [1, -2]).tolist()
    assert top.tolist() == [-keys.tolist().index(key) for key in range(8)]
    assert sorted(tickets) == list(range(512))
    assert wheel == 512 % 10


@pytest.mark.parametrize(
    "arch", ["sm_80", "sm_120a", thorough("sm_86"), thorough("sm_89"), thorough("sm_90a"), thorough("sm_100a")]
)
def test_atomics_of_every_type_on_every_target(arch):
    source = """#include <cuda_fp16.h>
    #include <cuda_bf16.h>
    KERNEL k(const int* x, __half* h, __nv_bfloat16* b, double* d, float* f, long long* s, u64* u, u32* w, u16* c) {
      int v = x[blockIdx.x * 256 + threadIdx.x], at = threadIdx.x % 64;
      atomicAdd(h + at, v), atomicAdd(b + at, v), atomicAdd(d + at, v), atomicAdd(f + at, v), atomicAdd(u + at, v);
      atomicAdd((__nv_bfloat162*)(b + 64) + at / 2, at % 2 ? __nv_bfloat162(0, v) : __nv_bfloat162(v, 0));
      atomicMin(s + at, v), atomicMax(w + at, v + 9);
      for (u16 seen = c[at], old; (old = atomicCAS(c + at, seen, seen + v + 9)) != seen;) seen = old;
    }"""
    x = np.random.default_rng(0).integers(-9, 10, (8, 64), "i4")
    h, d, f, s, u, w, c = (np.zeros(64, dtype) for dtype in ("f2", "f8", "f4", "i8", "i8", "u4", "u2"))
    b = np.zeros((2, 64), ml_dtypes.bfloat16)
    sim.launch(compile_ptx(source, arch=arch), "k", (2,), (256,), [x, h, b, d, f, s, u, w, c])
    np.testing.assert_array_equal(np.array([h, *b, d, f, u, c - 72.0], float), [x.sum(0)] * 7)
    np.testing.assert_array_equal([s, w], [x.min(0, initial=0), x.max(0) + 9])


@pytest.mark.parametrize("arch", ["sm_100a", thorough("sm_80"), thorough("sm_89"), thorough("sm_120a")])
def test_narrow_floats_and_wide_vectors_on_every_target(arch):
    source = """#include <cuda_fp4.h>
    #include <cuda_fp6.h>
    #include <cuda_fp8.h>
    struct __align__(32) Row { float at[8]; };
    KERNEL k(const Row* in, Row* out) {
      Row r = in[threadIdx.x];
      out[threadIdx.x] = {{
        float(__nv_fp8_e4m3(r.at[0])), float(__nv_fp8_e5m2(r.at[1])), float(__nv_fp6_e2m3(r.at[2])),
        float(__nv_fp6_e3m2(r.at[3])), float(__nv_fp4_e2m1(r.at[4])), float(__nv_fp8_e8m0(fabsf(r.at[5]))),
        fmaxf(fmaxf(r.at[5], r.at[6]), r.at[7]), float2(__nv_fp4x2_e2m1(float2{r.at[6], r.at[7]})).y}};
    }"""
    x, out = aligned(2048, "f4").reshape(256, 8), aligned(2048, "f4").reshape(256, 8)
    x[:] = np.random.default_rng(0).integers(1, 256, x.shape) / 32 * np.where(LANES % 2, 1, -1)[:, None]
    sim.launch(compile_ptx(source, arch=arch), "k", (1,), (256,), [x, out])
    names = ("float8_e4m3fn", "float8_e5m2", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn")
    want = [column.astype(getattr(ml_dtypes, name)) for column, name in zip(x.T, names)]
    want += [2 ** np.ceil(np.log2(abs(x[:, 5]))), x[:, 5:].max(1), x[:, 7].astype(ml_dtypes.float4_e2m1fn)]
    np.testing.assert_array_equal(out.T, np.array(want, "f4"))


def test_vectors_narrow_types_and_cache_hints():
    source = """KERNEL k(const float4* __restrict__ a, const char2* b, volatile short* c,
                          double2* out, bool flip, char add) {
      int t = threadIdx.x;
      float4 v = a[t], w = __ldcs(a + 255 - t);
      char2 s = __ldg(b + t);
      __stcg(out + t, {v.x + v.w + w.y, double((flip ? s.y : s.x) * c[t] + add)});
    }"""
    rng = np.random.default_rng(0)
    a, b, c = rng.random((256, 4), "f4"), rng.integers(-128, 128, (256, 2), "i1"), rng.integers(-999, 999, 256, "i2")
    out = np.zeros((256, 2))
    launch(source, a, b, c, out, np.True_, np.int8(-3))
    np.testing.assert_array_equal(out.T, [a[:, 0] + a[:, 3] + a[::-1, 1], b[:, 1] * c.astype(int) - 3])


@pytest.mark.parametrize("setter", [1, 200], ids=["same warp", "other warpgroup"])
def test_a_spinning_thread_does_not_starve_the_one_that_it_waits_for(setter):
    source = """KERNEL k(volatile int* flag, int setter) {
      if (threadIdx.x == 0) { while (!flag[0]); flag[1] = 1; }
      if (threadIdx.x == setter) flag[0] = 1;
    }"""
    flag = np.zeros(2, "i4")
    launch(source, flag, np.int32(setter))
    assert flag.tolist() == [1, 1]
    with pytest.raises(DeadlockError, match=r"still running after 5000 steps:\n.*thread 0: running"):
        sim.launch(compile_ptx(source), "k", (1,), (32,), [np.zeros(2, "i4"), np.int32(99)], max_steps=5000)


def test_printf_and_assert(capsys):
    source = r"""KERNEL k(int limit) {
      if (threadIdx.x % 100 == 1) printf("%3d %s %.2f %lld 100%%\n", threadIdx.x, "at", 0.5f * threadIdx.x, -1ll << 40);
      assert(threadIdx.x < limit);
    }"""
    launch(source, np.int32(256))
    assert capsys.readouterr().out == "".join(f"{t:3} at {t / 2:.2f} {-(2**40)} 100%\n" for t in (1, 101, 201))
    with pytest.raises(BackendError, match=r"thread 255 fails the assertion threadIdx\.x < limit"):
        launch(source, np.int32(255))


def test_printf_narrows_integers_and_refuses_what_it_does_not_know(capsys):
    source = r"""KERNEL k(bool is_odd) {
      printf("%hhd %hu %c%c %.f %d", 300, -1, 'a', (char)233, 2.75, 7);
      if (is_odd) printf("%a", 2.5);
    }"""
    launch(source, np.False_, threads=1)
    assert capsys.readouterr().out == "44 65535 a\xe9 3 7"
    with pytest.raises(BackendError, match=r"PTX line \d+.*conversion '%a'"):
        launch(source, np.True_, threads=1)
