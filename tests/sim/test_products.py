"""wgmma at every width, and the rules for its registers."""

import numpy as np
import pytest
from sim.ptx_text import run

from tkdsl.errors import BackendError, BoundsError, RaceError

THREAD = np.arange(128)
B_OFFSET, SHARED = 2048, 2048 + 256 * 32


def blocks(matrix):
    """Unswizzled K-major order: blocks of 8 rows by 16 bytes, the two halves of k adjacent."""
    return matrix.reshape(-1, 8, 2, 8).transpose(0, 2, 1, 3).ravel()


def multiply(n=8, signs="1, 1", a_in_registers=False, before="", during=""):
    """Stage A and B, run one wgmma, and return what it gives beside A @ B.T."""
    rng = np.random.default_rng(n)
    a, b = (rng.integers(-4, 5, (rows, 16)).astype("f2") for rows in (64, 256))
    row, column = THREAD // 32 * 16 + THREAD % 32 // 4, THREAD % 4 * 2
    a_registers = np.stack([a[row + 8 * (i // 2 % 2), column + 8 * (i // 4) + i % 2] for i in range(8)], 1)
    d, out = [f"%f{j}" for j in range(n // 2)], np.zeros((n // 2, 128), "f4")
    stage = "ld.global.v4.b32 {{%r0, %r1, %r2, %r3}}, [%at+{0}]; st.shared.v4.b32 [%r4+{0}], {{%r0, %r1, %r2, %r3}};"
    a_operand, transposes = ("{%r0, %r1, %r2, %r3}", "0") if a_in_registers else ("%d0", "0, 0")
    body = f""".reg .f32 %f<128>;
        mad.wide.u32 %at, %t, 16, %a0; mad.lo.u32 %r4, %t, 16, %s;
        {"".join(stage.format(offset) for offset in range(0, SHARED, 2048))}
        mad.wide.u32 %at, %t, 16, %a1; ld.global.v4.b32 {{%r0, %r1, %r2, %r3}}, [%at];
        shr.u32 %r5, %s, 4; cvt.u64.u32 %d0, %r5; or.b64 %d0, %d0, {8 << 16 | 16 << 32};
        add.u64 %d1, %d0, {B_OFFSET // 16};
        fence.proxy.async; bar.sync 0; wgmma.fence.sync.aligned; {before}
        wgmma.mma_async.sync.aligned.m64n{n}k16.f32.f16.f16 {{{", ".join(d)}}},
            {a_operand}, %d1, 0, {signs}, {transposes};
        wgmma.commit_group.sync.aligned; {during}
        wgmma.wait_group.sync.aligned 0;
        mad.wide.u32 %at, %t, 4, %a2;
        {"".join(f"st.global.f32 [%at+{512 * j}], {name};" for j, name in enumerate(d))}"""
    run(body, np.concatenate([blocks(a), blocks(b)]), a_registers, out, threads=128, shared=SHARED)
    got = np.zeros((64, n))
    for j, register in enumerate(out):
        got[row + 8 * (j // 2 % 2), 8 * (j // 4) + column + j % 2] = register
    return got, a.astype(float) @ b[:n].astype(float).T


@pytest.mark.parametrize("a_in_registers", [False, True])
def test_every_width(a_in_registers):
    for n in range(8, 257, 8):
        np.testing.assert_array_equal(*multiply(n, a_in_registers=a_in_registers))


@pytest.mark.parametrize(("signs", "factor"), [("-1, 1", -1), ("1, -1", -1), ("-1, -1", 1)])
def test_signs(signs, factor):
    got, product = multiply(signs=signs)
    np.testing.assert_array_equal(got, factor * product)


def test_an_accumulator_may_be_renamed_in_flight():
    np.testing.assert_array_equal(*multiply(during="mov.f32 %f9, %f0; mov.f32 %f0, %f10; mov.f32 %f0, %f9;"))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"during": "add.f32 %f9, %f0, %f0;"}, RaceError, "accumulator is read"),
        ({"during": "mov.f32 %f9, %f0; neg.f32 %f9, %f9;"}, RaceError, "accumulator is read"),
        ({"during": "mov.f32 %f0, 0f00000000;"}, RaceError, "register is overwritten"),
        ({"during": "add.u32 %r2, %r2, 1;"}, RaceError, "register is overwritten"),
        ({"during": f"st.shared.b16 [%s+{B_OFFSET + 6}], 0;"}, RaceError, "may still be reading"),
        ({"before": "neg.f32 %f1, %f1;"}, RaceError, "no wgmma.fence"),
        ({"before": "not.b32 %r9, %r1; mov.b32 %r1, %r9;"}, RaceError, "no wgmma.fence"),
        ({"before": "add.u64 %d1, %d1, 512;"}, BoundsError, "wgmma operand spans"),
        ({"before": "mad.wide.u32 %d1, %t, 1, %d1;"}, BackendError, "different matrix descriptors"),
        ({"before": f"or.b64 %d1, %d1, {1 << 62 | 1 << 49};"}, BackendError, "base offset"),
        ({"n": 12}, BackendError, "does not know"),
    ],
)
def test_misuse_raises(change, error, message):
    with pytest.raises(error, match=message):
        multiply(a_in_registers=True, **change)


@pytest.mark.parametrize(("shape", "name", "dtype"), [("k8", "f16", "f2"), ("k4", "tf32", "f4"), ("k16", "s8", "i1")])
def test_half_depth_mma_is_full_depth_with_zeros(shape, name, dtype):
    registers = np.random.default_rng(0).integers(-4, 5, (32, 16 // np.dtype(dtype).itemsize)).astype(dtype)
    sums, out = "s32" if name == "s8" else "f32", np.zeros((2, 32, 4), "u4")
    rest = f"row.col.{sums}.{name}.{name}.{sums} {{%r4, %r5, %r6, %r7}}"
    body = f"""mad.wide.u32 %at, %t, 16, %a0; ld.global.v4.b32 {{%r0, %r1, %r2, %r3}}, [%at];
        mad.wide.u32 %at, %t, 16, %a1;
        mma.sync.aligned.m16n8{shape}.{rest}, {{%r0, %r1}}, {{%r2}}, {{0, 0, 0, 0}};
        st.global.v4.b32 [%at], {{%r4, %r5, %r6, %r7}};
        mma.sync.aligned.m16n8k{2 * int(shape[1:])}.{rest}, {{%r0, %r1, 0, 0}}, {{%r2, 0}}, {{0, 0, 0, 0}};
        st.global.v4.b32 [%at+512], {{%r4, %r5, %r6, %r7}};"""
    run(body, registers, out)
    assert out.any()
    np.testing.assert_array_equal(out[0], out[1])
