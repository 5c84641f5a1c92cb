"""Arrays of any layout are reached in place, and nothing beside them is."""

import numpy as np
import pytest
from sim.cuda_c import compile_ptx
from sim.ptx_text import aligned, run

from tkdsl.backends import sim
from tkdsl.errors import BackendError, BoundsError


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:32].reshape(4, 8),
        lambda x: x[3:35].reshape(8, 4).T,
        lambda x: x.reshape(8, 16)[::-2, 15:0:-2],
        lambda x: np.broadcast_to(x[5:13], (4, 8)),
        lambda x: np.lib.stride_tricks.sliding_window_view(x, 8)[:4],
    ],
    ids=["dense", "transposed", "reversed", "broadcast", "overlapping"],
)
def test_a_pointer_is_the_first_element_of_its_view(view):
    source, whole = view(aligned(128)), np.zeros(64, "i4")
    body = f"""shr.u32 %r0, %t, 3; and.b32 %r1, %t, 7;
        mad.wide.s32 %at, %r0, {source.strides[0]}, %a0; mad.wide.s32 %at, %r1, {source.strides[1]}, %at;
        ld.global.b32 %r2, [%at]; mad.wide.s32 %at, %t, -8, %a1; st.global.b32 [%at], %r2;"""
    run(body, source, whole[::-2])
    np.testing.assert_array_equal(whole[::-2], source.ravel())
    assert not whole[::2].any()


def test_arguments_may_alias_and_keep_their_alignment():
    x, out = aligned(16), np.zeros(3, "i8")
    body = """st.global.b32 [%a0+12], -5; ld.global.s32 %d0, [%a1]; st.global.b64 [%a2], %d0;
        sub.s64 %d1, %a1, %a0; st.global.b64 [%a2+8], %d1; st.global.b64 [%a2+16], %a1;"""
    run(body, x, x[3:], out)
    assert out[:2].tolist() == [-5, 12]
    assert out[2] % 1024 == x[3:].ctypes.data % 1024


@pytest.mark.parametrize(
    ("array", "body", "message"),
    [
        (aligned(31), "mad.wide.u32 %at, %t, 4, %a0; ld.b32 %r0, [%at];", "thread 31 reads 4 bytes at offset 124 of"),
        (aligned(8)[4:], "st.global.b32 [%a0+-4], 0;", "offset -4 of argument 0, which holds 16 bytes"),
        (aligned(3), "ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%a0];", "16 bytes at offset 0 .* holds 12"),
        (aligned(8)[1:], "ld.global.b64 %d0, [%a0];", "not aligned to 8"),
        (aligned(8)[::2], "ld.global.b32 %r0, [%a0+4];", "between its elements"),
        (aligned(8)[::2], "st.global.b64 [%a0], 0;", "between its elements"),
        (np.broadcast_to(aligned(1), 8), "st.global.b32 [%a0], 0;", "read-only"),
        (np.broadcast_to(aligned(8)[::2], (2, 4)), "red.global.add.u32 [%a0], 1;", "read-only"),
        (aligned(8).reshape(2, 4)[:, :0], "ld.global.b8 %h0, [%a0];", "holds 0 bytes"),
        (None, "ld.global.b32 %r0, [%a0+8];", "address 0x8, which is in no array"),
        (aligned(3), "cp.async.cg.shared.global [%s], [%a0], 16, 13;", "offset 12"),
        (None, "ld.shared.b32 %r0, [%s+64];", "offset 64 of shared memory, which holds 64 bytes"),
        (None, "st.shared.b32 [%s+-4], 0;", "offset -4 of shared memory"),
        (None, "ld.shared.b32 %r0, [%s+2];", "not aligned to 4"),
        (None, "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%s+8];", "not aligned to 16"),
        (None, "mapa.shared::cluster.u32 %r0, %s, 1; ld.shared::cluster.b32 %r0, [%r0];", "rank 1 in a cluster of 1"),
        (None, ".local .align 4 .b8 frame[8]; st.local.b32 [frame+8], 0;", "offset 8 of its local memory"),
        (None, "cvta.shared.u64 %d0, pool; ld.global.b32 %r0, [%d0];", "in no array"),
    ],
)
def test_stray_accesses_raise(array, body, message):
    with pytest.raises(BoundsError, match=rf"PTX line \d+, block \(0, 0, 0\).*{message}"):
        run(body, array, shared=64)


def test_a_read_only_view_does_not_lock_its_writable_neighbour():
    x = aligned(8)
    frozen = np.broadcast_to(x, 8)
    run("st.global.b32 [%a1], 9;", frozen, x[2:4])
    assert x[2] == 9
    with pytest.raises(BoundsError, match="read-only"):
        run("st.global.b32 [%a1+8], 9;", frozen, x[2:4])


def test_memory_that_nothing_wrote_is_poison():
    out = np.zeros(3, "f4")
    body = """.local .align 4 .b8 frame[4]; ld.shared.f32 %r0, [%s]; ld.local.f32 %r1, [frame];
        st.global.f32 [%a0], %r0; st.global.f32 [%a0+4], %r1; st.global.f32 [%a0+8], %r2;"""
    run(body, out, shared=4)
    assert np.isnan(out).all()


def move_box(source, target, load_at=(0, 0), store_at=(0, 0), offset=0):
    kernel = """KERNEL k(MAP in, MAP out, int2 load_at, int2 store_at, int offset) {
      u64* full = (u64*)(pool + 2048);
      init(full, 1), expect(full, 1024), load_box(pool + offset, in, load_at.x, load_at.y, full), wait(full, 0);
      store_box(out, store_at.x, store_at.y, pool + offset);
      PTX("cp.async.bulk.commit_group;\\n cp.async.bulk.wait_group 0;");
    }"""
    places = [np.array(place, "i4").view("V8")[0] for place in (load_at, store_at)]
    sim.launch(compile_ptx(kernel), "k", (1,), (1,), [source, target, *places, np.int32(offset)], 2056)


def test_tensor_maps_may_view_the_same_memory():
    x = aligned(40 * 32).reshape(40, 32)
    want = x.copy()
    want[1:17:2, 16:] = np.pad(x[:12:2, :12], ((2, 0), (4, 0)))
    move_box(sim.TensorMap(x[::2, :12], (8, 32), 128), sim.TensorMap(x[1::2], (8, 32), 128), (-2, -4), (0, 16))
    np.testing.assert_array_equal(x, want)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"load_at": (0, 1)}, BoundsError, "multiple of 16 bytes"),
        ({"store_at": (-1, 0)}, BoundsError, "negative position"),
        ({"offset": 64}, BoundsError, "not aligned to 128"),
        ({"offset": 1152}, BoundsError, "spans 1024 bytes from offset 1152"),
        ({"source": sim.TensorMap(aligned(256), (256,))}, BoundsError, "tensor map of rank 1"),
        ({"target": sim.TensorMap(np.broadcast_to(aligned(32), (8, 32)), (8, 32))}, BoundsError, "read-only"),
        ({"source": sim.TensorMap(aligned(256).reshape(16, 16), (16, 16), 128)}, BackendError, "narrower"),
    ],
)
def test_misplaced_boxes_raise(change, error, message):
    tensor = sim.TensorMap(aligned(256).reshape(8, 32), (8, 32))
    with pytest.raises(error, match=message):
        move_box(**{"source": tensor, "target": tensor} | change)
