"""The rules of tensor memory, on PTX that is written by hand."""

import re

import numpy as np
import pytest
from sim.ptx_text import run
from sim.tensor_cores.handwritten import AFTER, BEFORE, check_pipeline, instruction_descriptor, issue, pipeline
from sim.tensor_cores.operands import scaled_operand

from tkdsl.backends import sim
from tkdsl.errors import BackendError, BoundsError, DeadlockError, RaceError

ALLOCATE = "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%s], {0}; ld.shared.u32 {1}, [%s];\n".format
FREE = "tcgen05.dealloc.cta_group::1.sync.aligned.b32 {1}, {0};\n".format
LOAD = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r1}, [%r0];\n"
STORE = "tcgen05.st.sync.aligned.32x32b.x1.b32 [%r0], {%t};\n"
WAIT = "tcgen05.wait::{}.sync.aligned;\n".format


def run_warps(body, *arrays, **options):
    return run(body, *arrays, shared=16, **{"target": "sm_100a", **options})


def mma(operands="[%base], %d0, %d1", kind="f16", scales="", **fields):
    issued = f"tcgen05.mma.cta_group::1.kind::{kind} {operands}, %r0, {scales} 0;"
    return f"\nmov.b32 %r0, {instruction_descriptor(**fields)}; {issued}"


@pytest.mark.parametrize("blocks", [1, 2])
def test_a_pipeline_is_right_in_any_interleaving(blocks):
    for seed in (None, *range(6)):
        record = check_pipeline(pipeline(blocks), blocks, seed=seed)
    assert record.flops == record.main_loops.flops == 2 * 2 * (128 * blocks) * (8 * blocks) * 16
    assert (record.instructions["tensor"], record.instructions["tmem"]) == (2, 16 * blocks)
    assert record.assumed_orders == []


@pytest.mark.parametrize("blocks", [1, 2])
@pytest.mark.parametrize(
    ("words", "occurrence", "error", "message"),
    [
        ("bar.sync|barrier.cluster", 0, (RaceError, BoundsError), "nothing orders|holds no columns"),
        ("fence.proxy.async", 0, RaceError, "tcgen05.mma that reads .* not published to the async proxy"),
        ("wait::st", 0, RaceError, r"(?s)tcgen05.st of warp .* may still be using.*tcgen05.wait::st"),
        ("before_thread_sync", 0, RaceError, r"(?s)has not handed over.*fence::before_thread_sync"),
        ("mbarrier.arrive", 0, DeadlockError, "waiting for parity 0"),
        ("try_wait", 0, RaceError, "which the tcgen05|more than its"),
        ("after_thread_sync", 0, RaceError, r"(?s)the tcgen05.ld of .* with no fence since.*fence::after_thread_sync"),
        ("wait::ld", 0, RaceError, "register is used while the tcgen05.ld"),
        ("try_wait", 1, RaceError, "nothing orders the two|more than its"),
        ("after_thread_sync", 1, RaceError, "the tcgen05.mma of .* with no fence since"),
        ("tcgen05.commit", 0, DeadlockError, "1 of 1 arrivals"),
        ("bar.sync|barrier.cluster", 1, (RaceError, BoundsError), "tcgen05.dealloc .* may still|holds no columns"),
        ("dealloc", 0, BackendError, "exits with the 32 columns"),
    ],
)
def test_deleting_any_synchronization_of_the_pipeline_raises(blocks, words, occurrence, error, message):
    lines = pipeline(blocks).split("\n")
    del lines[[number for number, line in enumerate(lines) if re.search(words, line)][occurrence]]
    with pytest.raises(error, match=message) as caught:
        check_pipeline("\n".join(lines), blocks)
    assert "PTX line" in str(caught.value)


def test_other_compilers_may_leave_out_the_fences_and_use_loaded_registers_at_once():
    ptx = pipeline(1).replace(BEFORE, "").replace(AFTER, "")
    ptx = ptx.replace("tcgen05.wait::ld", "neg.f32 %r30, %r0; tcgen05.wait::ld")
    check_pipeline(ptx, 1, strict_tcgen05=False)
    with sim.recording(strict_tcgen05=False):
        check_pipeline(ptx, 1)
        with pytest.raises(RaceError, match="has not handed over"):
            check_pipeline(ptx, 1, strict_tcgen05=True)
        with pytest.raises(RaceError, match=r"tcgen05.ld of .* may still be using"):
            check_pipeline(ptx.replace(WAIT("ld").strip(), ""), 1)


def test_a_relaxed_signal_hands_over_tensor_memory_but_no_ordinary_store():
    """As in the manual's own patterns."""
    body = f"""setp.lt.u32 %p0, %t, 32; setp.eq.u32 %p1, %t, 0; setp.ge.u32 %p2, %t, 128;
        @%p0 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%s], 32;
        @%p1 mbarrier.init.shared.b64 [%s+8], 32; bar.sync 0; ld.shared.u32 %r0, [%s];
        @%p2 bra READ; @!%p0 bra END;
        {STORE} {WAIT("st")} @%p1 st.shared.u32 [%s+4], 1; {BEFORE} mbarrier.arrive.relaxed.cta.shared.b64 _, [%s+8];
        bra END;
        READ: mbarrier.try_wait.parity.relaxed.cta.shared.b64 %p3, [%s+8], 0; @!%p3 bra READ;
        {AFTER} {LOAD} {WAIT("ld")} mad.wide.u32 %at, %t, 4, %a0; st.global.u32 [%at], %r1; // then
        END: bar.sync 0; @%p0 {FREE(32, "%r0")}"""
    run_warps(body, out := np.zeros(160, "u4"), threads=160)
    np.testing.assert_array_equal(out[128:], range(32))
    with pytest.raises(RaceError, match="nothing orders the two"):
        run_warps(body.replace("// then", "ld.shared.u32 %r2, [%s+4];"), out, threads=160)


@pytest.mark.parametrize(
    ("blocks", "old", "new", "error", "message"),
    [
        (1, "@!%p1 bra END;", "", RaceError, r"tcgen05.mma of warp 4 \(lane 1\) writes .* of warp 4 \(lane 0\)"),
        (1, "tcgen05.commit", "st.shared.b32 [%s+4], 0; tcgen05.commit", RaceError, "tcgen05.mma .* still be reading"),
        (1, "%own, 65536, %base", "%own, 0, %base", BoundsError, "reaches only lanes 32 to 63"),
        (1, "and.b32 %own, %t, 96;", "mov.b32 %own, %t;", BackendError, "different tensor memory addresses"),
        (1, "%own, 65536, %base", "%own, 65536, 0", BoundsError, "columns 16 to 23 .* holds columns 480 to 511"),
        (1, "[%base], [%base+16]", "[%base+12], [%base+16]", RaceError, "also uses as an operand"),
        (1, "commit.cta_group::1", "commit.cta_group::2", BackendError, "the same cta_group"),
        (1, "sm_100a", "sm_120a", BackendError, "needs the target sm_100a or"),
        (1, "[%r1];", "[%r1]; mbarrier.inval.shared.b64 [%r1];", RaceError, "invalidated before the commit"),
        (2, "mov.u16 %h0, 3", "mov.u16 %h0, 1", DeadlockError, "waiting for parity 0"),
        (2, "mov.u16 %h0, 3", "mov.u16 %h0, 7", BoundsError, "rank 2 in a cluster of 2"),
        (2, "arrive.release.cluster", "arrive.release.cta", RaceError, r"\.cluster scope"),
        (2, "@%p0 tcgen05.alloc", "setp.eq.and.u32 %p4, %rank, 0, %p0; @%p4 tcgen05.alloc", DeadlockError, "its pair"),
    ],
)
def test_misuse_of_the_pipeline_raises(blocks, old, new, error, message):
    assert old in pipeline(blocks)
    with pytest.raises(error, match=message):
        check_pipeline(pipeline(blocks).replace(old, new), blocks)


def test_a_pair_must_meet_before_it_frees_tensor_memory():
    start, _, end = pipeline(2).rpartition("barrier.cluster.arrive; barrier.cluster.wait;")
    with pytest.raises(RaceError, match=r"tcgen05.dealloc .* tcgen05.ld of .* cluster rank . .* may still be using"):
        check_pipeline(f"{start} bar.sync 0; {end}", 2)


def test_a_pair_needs_an_even_cluster():
    with pytest.raises(BackendError, match="even number of blocks"):
        check_pipeline(pipeline(2), 1)


def test_a_commit_covers_only_its_own_thread():
    ptx = pipeline(1).replace("@!%p1 bra END;", "setp.eq.u32 %p4, %t, 129;")
    with pytest.raises(RaceError, match=r"tcgen05.mma or tcgen05.cp of warp 4 \(lane 0\) .* may still be using"):
        check_pipeline(
            ptx.replace("tcgen05.mma", "@%p1 tcgen05.mma").replace("tcgen05.commit", "@%p4 tcgen05.commit"), 1
        )


def test_commits_may_not_outrun_the_waits():
    commit = "add.u32 %r1, %s, 8192; tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%r1];"
    with pytest.raises(RaceError, match="more than its 1 arrivals"):
        issue(commit)


def test_fresh_and_freed_columns_are_poison():
    def read(row):
        return f"{LOAD} {WAIT('ld')} mad.wide.u32 %at, %t, 4, %a0; st.global.u32 [%at+{128 * row}], %r1;"

    body = ALLOCATE(32, "%r0") + read(0) + STORE + WAIT("st") + read(1) + FREE(32, "%r0")
    body += "bar.warp.sync -1;" + ALLOCATE(32, "%r0") + read(2) + FREE(32, "%r0")
    run_warps(body, out := np.zeros((3, 32), "i4"))
    np.testing.assert_array_equal(out, [[-1] * 32, range(32), [-1] * 32])


def test_an_allocation_waits_until_columns_are_free():
    body = f"""setp.ge.u32 %p0, %t, 32; @%p0 bra SECOND;
        {ALLOCATE(512, "%r0")} bar.sync 0; nanosleep.u32 1; bra FREE;
        SECOND: bar.sync 0; add.u32 %s, %s, 4; {ALLOCATE(512, "%r0")}
        FREE: {FREE(512, "%r0")} st.global.u32 [%a0], %r0;"""
    for seed in range(4):
        run_warps(body, out := np.ones(1, "u4"), threads=64, seed=seed)
        assert out == 0


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (ALLOCATE(48, "%r0"), BackendError, "powers of two from 32 to 512 columns, not 48"),
        (ALLOCATE(16, "%r0"), BackendError, "not 16"),
        (ALLOCATE(32, "%r0") + ALLOCATE(64, "%r1"), BackendError, "64 columns of tensor memory after asking for 32"),
        (ALLOCATE(512, "%r0") + ALLOCATE(32, "%r1"), DeadlockError, "room to allocate 32 .* holds columns 0 to 511"),
        ("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" + ALLOCATE(32, "%r0"), BackendError, "gave up"),
        (ALLOCATE(64, "%r0") + FREE(32, "%r0"), BoundsError, "no allocation has 32 columns"),
        (ALLOCATE(32, "%r0") + FREE(32, "%r0") * 2, BoundsError, "holds no columns"),
        (ALLOCATE(32, "%r0") + FREE(32, "%r0") + LOAD, BoundsError, "tcgen05.ld reads .* holds no columns"),
        ("setp.ne.u32 %p0, %t, 0; @%p0 ret;" + ALLOCATE(32, "%r0"), BackendError, "all 32 threads"),
        (ALLOCATE(32, "%r0") + STORE + FREE(32, "%r0"), RaceError, "tcgen05.dealloc .* tcgen05.st .* still be using"),
        (ALLOCATE(32, "%r0") + STORE + LOAD, RaceError, "wait::st"),
        (ALLOCATE(32, "%r0") + STORE + WAIT("ld") + STORE, RaceError, "wait::st"),
        (ALLOCATE(32, "%r0") + LOAD + STORE, RaceError, "wait::ld"),
        (ALLOCATE(32, "%r0") + LOAD + "mov.b32 %r2, %r1; neg.f32 %r3, %r2;", RaceError, "register is used"),
        (ALLOCATE(32, "%r0") + LOAD + "mov.b32 %r1, 0;", RaceError, "register is used"),
        (ALLOCATE(32, "%r0") + "add.u32 %r0, %r0, 0x100000;" + LOAD, BoundsError, "32 lanes .* from lane 16"),
        (LOAD.replace("32x32b.x1", "16x256b.x64"), BackendError, "more than 128 registers"),
        (LOAD.replace("ld.", "ld.red.min."), BackendError, "does not know"),
        ("tcgen05.shift.cta_group::1.down [%r0];", BackendError, "does not know"),
    ],
)
def test_misuse_of_tensor_memory_raises(body, error, message):
    with pytest.raises(error, match=message) as caught:
        run_warps(body)
    assert "PTX line" in str(caught.value)


COPY = "\ntcgen05.cp.cta_group::1.128x256b [%base+8], %d0;"
FROM_COLUMN_8 = mma("[%base], [%base+8], %d1")


@pytest.mark.parametrize(
    ("first", "second", "is_promised"),
    [
        (mma(), mma(), True),
        (mma(), mma("[%base+8], %d0, %d1"), True),
        (COPY, FROM_COLUMN_8, True),
        (mma(), mma(columns=16), False),
        (FROM_COLUMN_8, mma("[%base+8], %d0, %d1"), False),  # as in FlashAttention-4
        (mma("[%base+8], %d0, %d1"), FROM_COLUMN_8, False),
        (FROM_COLUMN_8, COPY, False),
    ],
)
def test_reliance_on_the_order_of_issue_is_reported(first, second, is_promised):
    _, record = issue(first + second)
    lines = tuple(line.number for line in record.lines if re.search(r"tcgen05\.(mma|cp)", line.text))
    assert record.assumed_orders == ([] if is_promised else [lines])


@pytest.mark.parametrize(
    ("work", "error", "message"),
    [
        (mma(rows=256), BackendError, "M must be 64 or 128"),
        (mma(columns=264), BackendError, "N must be a multiple of 8, up to 256"),
        (mma(kind="i8", columns=40, rest=2 << 4), BackendError, "N must be a multiple of 16"),
        (mma(kind="f8f6f4", rest=1 << 4 | 1 << 16), BackendError, "N must be a multiple of 16"),
        (mma(kind="tf32"), BackendError, "gives A the type 0"),
        (mma(kind="f8f6f4", rest=1 << 4 | 3 << 10), BackendError, "gives B the type 3, which is not simulated"),
        (mma(kind="tf32", rest=1 << 4 | 2 << 7 | 2 << 10 | 1 << 15), BackendError, "MN-major tf32"),
        (mma(rest=1 << 4 | 1 << 7), BackendError, "the same 16-bit type"),
        (mma(rest=1 << 4 | 1 << 2), BackendError, "must agree with .sp"),
        (mma(rest=1 << 4 | 1 << 6), BackendError, "reserved"),
        (mma("[%base], [%base+8], %d1", rest=1 << 4 | 1 << 15), BackendError, "cannot be MN-major"),
        (mma("[%base+0x100000], %d0, %d1"), BoundsError, "D must start at lane 0"),
        (mma("[%base], [%base+0x100008], %d1", rows=64), BoundsError, "A must start at lane 0"),
        (mma("[%base+28], %d0, %d1"), BoundsError, "writes columns 508 to 515"),
        (mma(scales="{0, 1, 0, 0},"), BackendError, "disables output lanes"),
        (f"xor.b64 %d1, %d1, {1 << 46};" + mma(), BackendError, "bits 46 to 48"),
        (f"or.b64 %d1, %d1, {1 << 61};" + mma(), BackendError, "32-byte atoms"),
        ("add.u64 %d0, %d0, 400;" + mma(), BoundsError, "tcgen05.mma operand spans"),
        (mma().replace("mma.", "mma.ws."), BackendError, "does not know"),
        (COPY + "st.shared.b32 [%s], 1;", RaceError, "tcgen05.cp .* may still be reading"),
    ],
)
def test_misuse_of_an_mma_raises(work, error, message):
    with pytest.raises(error, match=message):
        issue(work)


def scaled_product(spelling, name, block, first_bytes=(0, 0), spoil=lambda words: None):
    """What one block-scaled MMA gives, beside what it should."""
    depth, code = (64, 1) if name == "e2m1" else (32, 0)
    (a, a_scales, left), (b, b_scales, right) = (scaled_operand(name, rows, depth, block, rows) for rows in (128, 16))
    words = np.zeros((4, 32, 32, 4), "u1")  # by quarter, lane, column and byte
    for scales, column, first in zip((a_scales, b_scales), (16, 20), first_bytes):
        for row, own in enumerate(scales):
            words[:, row % 32, column + row // 32, first : first + len(own)] = own
    spoil(words)
    rest = code << 7 | code << 10 | (block == 32) << 23 | first_bytes[0] << 29 | first_bytes[1] << 4
    work = mma(kind=spelling, scales="[%base+16], [%base+20],", columns=16, rest=rest)
    return issue(work, a, b, words.view("u4").reshape(128, 32))[0].view("f4")[:, :16], left @ right.T


@pytest.mark.parametrize(
    "form",
    [
        ("mxf8f6f4.block_scale.scale_vec::1X", "e4m3", 32, (3, 1)),
        ("mxf4.block_scale.scale_vec::2X", "e2m1", 32, (0, 2)),
        ("mxf4nvf4.block_scale.scale_vec::4X", "e2m1", 16),
    ],
)
def test_each_operand_has_its_own_first_scale_byte(form):
    np.testing.assert_array_equal(*scaled_product(*form))


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (("mxf4.block_scale", "e2m1", 32, (1, 0)), "start on a multiple of 2 bytes"),
        (("mxf4nvf4.block_scale.block16", "e2m1", 32), "those for 16 ue4m3"),
        (("mxf4nvf4.block_scale.block32", "e2m1", 32), "does not know"),
        (("mxf4.block_scale", "e2m1", 32, (0, 0), lambda words: words[2].fill(0)), "differ between the quarters"),
        (("mxf4nvf4.block_scale.block16", "e2m1", 16, (0, 0), lambda words: words.fill(0xB8)), "top bit"),
    ],
)
def test_misuse_of_scales_raises(form, message):
    with pytest.raises(BackendError, match=message):
        scaled_product(*form)


def test_the_warps_of_a_warpgroup_may_set_their_registers_at_different_instructions():
    def split(count):
        body = f"""setp.lt.u32 %p0, %t, 32; @%p0 bra OTHER;
            setmaxnreg.dec.sync.aligned.u32 40; ret;
            OTHER: setmaxnreg.dec.sync.aligned.u32 {count};"""
        return run_warps(body, threads=128, registers=64)

    assert split(40).instructions["sync"] == 4
    with pytest.raises(BackendError, match=r"ask for \d+ and for \d+ registers"):
        split(48)


def test_exp2_by_polynomial_in_packed_arithmetic():
    """FlashAttention-4's recipe. Rounding down leaves the floor in the low bits of a sum with 1.5 * 2**23."""

    def pair(number):
        return f"0x{int(np.full(2, number, 'f4').view('u8')[0]):016x}"

    x = np.linspace(-140, 0.5, 64, dtype="f4")
    horner = "".join(f"mov.b64 %d4, {pair(c)}; fma.rn.ftz.f32x2 %d3, %d3, %d0, %d4;" for c in (0.227564, 0.695146, 1))
    body = f"""mad.wide.u32 %at, %t, 8, %a0; ld.global.v2.f32 {{%r0, %r1}}, [%at];
        max.f32 %r0, %r0, 0fC2FC0000, 0fFF800000; max.f32 %r1, 0fFF800000, %r1, 0fC2FC0000; mov.b64 %d0, {{%r0, %r1}};
        mov.b64 %d4, {pair(1.5 * 2**23)}; add.rm.ftz.f32x2 %d1, %d0, %d4; sub.rn.ftz.f32x2 %d2, %d1, %d4;
        sub.rn.ftz.f32x2 %d0, %d0, %d2; mov.b64 %d3, {pair(0.077119)}; {horner}
        mov.b64 {{%r0, %r1}}, %d1; mov.b64 {{%r2, %r3}}, %d3;
        mad.lo.u32 %r0, %r0, {1 << 23}, %r2; mad.lo.u32 %r1, %r1, {1 << 23}, %r3;
        st.global.v2.f32 [%at], {{%r0, %r1}};"""
    run_warps(body, out := x.copy())
    np.testing.assert_allclose(out, np.exp2(np.maximum(x, -126).astype(float)), rtol=9e-5)
