"""Warp-specialised attention through NVRTC: the kind of kernel that the simulator exists for."""

import re

import numpy as np
import pytest
from sim.cuda_c import HERE, compile_ptx, wgmma_function
from support import thorough

from tkdsl.backends import sim
from tkdsl.errors import DeadlockError, RaceError


def attention_ptx(consumers=2, keys=64, use_tma=True):
    products = wgmma_function("multiply_qk", keys, False, ", 1, 1, 0, 0")
    products += wgmma_function("multiply_pv", 64, True, ", 1, 1, 1")
    options = f"-DCONSUMERS={consumers}", f"-DKEYS={keys}", f"-DUSE_TMA={int(use_tma)}"
    return compile_ptx(products + (HERE / "attention.cu").read_text(), *options)


def check_attention(ptx, length=256, consumers=2, keys=64, **options):
    q, k, v = np.random.default_rng(0).standard_normal((3, length, 64)).astype(np.float16)
    out, rows = np.full_like(q, np.nan), 64 * consumers
    maps = [sim.TensorMap(array, (box, 64), 128) for array, box in ((q, rows), (k, keys), (v, keys), (out, 64))]
    args, shared = [*maps, q, k, v, out, np.int32(length)], 128 * (rows + 4 * keys) + 72
    sim.launch(ptx, "attention", (-(-length // rows),), (128 * (consumers + 1),), args, shared, **options)
    weights = np.exp(q.astype(float) @ k.astype(float).T / 8)
    np.testing.assert_allclose(out, weights / weights.sum(1, keepdims=True) @ v.astype(float), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("consumers", "keys", "use_tma", "length"),
    [
        (2, 64, True, 256),
        (2, 64, False, 203),
        thorough(2, 176, True, 400),
        thorough(1, 96, True, 77),
        thorough(3, 80, True, 250),
    ],
)
def test_matches_numpy(consumers, keys, use_tma, length):
    check_attention(attention_ptx(consumers, keys, use_tma), length, consumers, keys)


@pytest.mark.parametrize(
    ("use_tma", "pattern", "replacement", "error", "message"),
    [
        (True, r"wait_group.sync.aligned 1", "wait_group.sync.aligned 2", RaceError, "in flight|may still be reading"),
        (True, r"wgmma.fence.sync.aligned;", "", RaceError, "no wgmma.fence"),
        (True, r"bar.arrive [^;]*;", "", DeadlockError, "barrier 1, which 128 of 256 threads have reached"),
        (True, r"cp.async.bulk.wait_group.read 0;", "", RaceError, "exits while a bulk store"),
        (True, r"inc.sync.aligned.u32 232", "inc.sync.aligned.u32 240", DeadlockError, "72 more registers.*has 64"),
        (False, r"fence.proxy.async;", "", RaceError, "not published to the async proxy"),
        (False, r"mbarrier.arrive.shared::cta.b64 [^;]*;", "", DeadlockError, "128 of 128 arrivals"),
    ],
)
def test_a_broken_protocol_raises(use_tma, pattern, replacement, error, message):
    broken, count = re.subn(pattern, replacement, attention_ptx(use_tma=use_tma))
    assert count
    with pytest.raises(error, match=message):
        check_attention(broken)


def test_the_register_pool_follows_the_reported_count():
    check_attention(attention_ptx(), registers=168)
    with pytest.raises(DeadlockError, match="more registers"):
        check_attention(attention_ptx(), registers=160)
