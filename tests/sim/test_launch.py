"""Launches and PTX that a GPU would refuse are refused, with a reason."""

import numpy as np
import pytest
from sim.ptx_text import HEADER, kernel, run

from tkdsl.backends import sim
from tkdsl.errors import ArgumentError, BackendError

X = np.zeros((16, 64), "f2")


def test_every_thread_of_a_three_dimensional_launch_runs_once():
    out = np.zeros((2, 3, 2, 5, 6, 7), "i4")
    names = [f"%{kind}.{axis}" for kind in ("ctaid", "tid") for axis in "zyx"]
    body = "".join(f"mad.wide.u32 %a0, {name}, {stride}, %a0;" for name, stride in zip(names, out.strides))
    sim.launch(kernel(body + "red.global.add.u32 [%a0], 1;", 1), "k", (2, 3, 2), (7, 6, 5), [out])
    assert (out == 1).all()


def test_scopes_have_their_own_registers_and_labels():
    out = np.zeros(32, "i4")
    count = """{ .reg .b32 %r0; mov.b32 %r0, 0;
        L: add.s32 %r1, %r1, 010; add.s32 %r0, %r0, 1; setp.le.s32 %p0, %r0, %t; @%p0 bra L; }"""
    body = f"""mov.b32 %r0, 0x3U; mov.b32 %r1, 0; {count} /* twice;
        over */ {count} rem.u32 %r2, %t, 2; table: .branchtargets even, odd; brx.idx %r2, table;
        odd: add.s32 %r1, %r1, %r0; even: mad.wide.u32 %at, %t, 4, %a0; st.global.b32 [ %at + 0 ], %r1;"""
    run(body, out)
    assert out.tolist() == [16 * (t + 1) + 3 * (t % 2) for t in range(32)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tex.1d.v4.f32.s32 %r0, [%d0];", "does not know the instruction tex"),
        ("add.f16x2.wrap %r0, %r0, %r0;", "does not know"),
        ("mul.s32 %r0, %r0, %r0;", "does not know"),
        ("cvt.f32.s32 %r0, %r0;", "does not know"),
        ("add.s32 %r0, %r0;", "takes 3 operands, not 2"),
        ("fence.sc.gpu %r0;", "takes 0 operands, not 1"),
        ("cp.async.commit_group 0;", "takes 0 operands, not 1"),
        ("nanosleep.u32 1, 2;", "takes 1 operands, not 2"),
        ("add.s32 %r0, %r0, %r40;", "expected a declared name"),
        ("add.s32 %r0, %r0, %d0;", "64-bit register"),
        ("add.s32 %r0, %r0, 09;", "or an integer"),
        ("add.f32 %r0, %r0, 1;", "is an integer"),
        ("add.s32 5, %r0, %r0;", "not a declared register"),
        ("ld.global.v2.b32 {%r0}, [%d0];", "expected 2 registers"),
        ("atom.global.v2.f32.add {%r0}, [%d0], {%r1, %r2};", "expected 2 registers"),
        ("ld.global.b32 %r0, %d0;", "address in brackets"),
        ("ld.global.b32 %r0, [pool];", "is in .shared memory"),
        ("bra nowhere;", "label nowhere is not defined"),
        ("twice: twice:", "defined twice"),
        ("call missing;", "missing is not defined"),
        (".reg .v4 .f32 vector;", "declaration"),
        ("bar.red.popc.u32 %r0,, %p0;", "operand is missing"),
        (".local .align 0 .b8 frame[4];", "not a valid alignment"),
        (".local .b8 frame[99999999999];", "too large"),
        ("{" * 99, "nest more than"),
        ("add.s32 %r0, %r0, ٣;", "cannot parse"),
        ("#include", "cannot parse"),
        ("trap;", "traps"),
    ],
)
def test_bad_ptx_names_its_line(text, message):
    ptx = kernel(f"\n{text}")
    line = ptx.split("\n").index(text) + 1
    with pytest.raises(BackendError, match=rf"PTX line {line}\b.*{message}"):
        sim.launch(ptx, "k")


@pytest.mark.parametrize(
    ("ptx", "message"),
    [
        ("", "no .target"),
        (kernel("")[:-1], "ends inside a function"),
        (HEADER + ".global .u8 a[1]; .global .u8 b[1] = {a}; .entry k() { ld.global.u8 _, [b]; }", "cannot hold"),
        (HEADER + ".entry k() .maxnreg { }", "not valid"),
        (HEADER + ".func f() { call f; } .entry k() { call f; }", "recursive"),
    ],
)
def test_bad_modules(ptx, message):
    with pytest.raises(BackendError, match=message):
        sim.launch(ptx, "k")


@pytest.mark.parametrize(
    ("directives", "options", "message"),
    [
        ("", {"entry": "other"}, "no entry named 'other'; it has: k"),
        ("", {"grid": (0, 1, 1)}, "the grid is"),
        ("", {"grid": (1, 65536)}, "the grid is"),
        ("", {"grid": 3}, "one to three integers"),
        ("", {"block": (64, 32)}, "more than the 1024 threads"),
        (".maxntid 128, 1, 1", {"block": (160,)}, "more than the 128 threads"),
        (".reqntid 128", {"block": (64, 2)}, r"requires \(128, 1, 1\)"),
        (".reqnctapercluster 2, 1, 1", {"grid": (3,)}, "not a multiple of the cluster"),
        (".reqnctapercluster 2, 1, 1", {"cluster": (1, 1, 1)}, r"requires \(2, 1, 1\)"),
        ("", {"grid": (8, 8), "cluster": (8, 8)}, "more than the 16 blocks"),
        ("", {"shared_bytes": 227 * 1024 + 1}, "exceed the 232448 of sm_90"),
        ("", {"shared_bytes": -1}, "non-negative"),
        ("", {"block": (512,), "registers": 129}, "cannot have 129 registers"),
        ("", {"registers": "168"}, "registers must be a non-negative integer"),
        ("", {"ptx": b".version 8.0"}, "must be a str, not bytes"),
        ("", {"args": [X]}, "takes 0 arguments, but 1"),
    ],
)
def test_bad_launches(directives, options, message):
    with pytest.raises(ArgumentError, match=message):
        sim.launch(**{"ptx": kernel("", 0, directives), "entry": "k"} | options)


@pytest.mark.parametrize(
    ("parameter", "argument"),
    [
        (".u32 p", 1),
        (".u32 p", np.int64(1)),
        (".u32 p", np.float32(1)),
        (".f32 p", np.int32(1)),
        (".u32 p", X),
        (".f64 p", None),
        (".u64 p", np.array([None])),
        (".u64 p", sim.TensorMap(X, (8, 8))),
        (".align 8 .b8 p[128]", sim.TensorMap(X, (8, 8))),
        (".align 64 .b8 p[128]", X),
    ],
)
def test_arguments_must_suit_their_parameters(parameter, argument):
    with pytest.raises(ArgumentError, match="argument 0 is a"):
        sim.launch(f"{HEADER}.entry k(.param {parameter}) {{ ret; }}", "k", args=[argument])


@pytest.mark.parametrize(
    ("array", "box", "swizzle", "message"),
    [
        (X.reshape(1, 1, 1, 1, 16, 64), (1, 1, 1, 1, 8, 8), 0, "rank must be 1 to 5"),
        (X, (8,), 0, "one side for each axis"),
        (X, 8, 0, "tuple of integers"),
        ([1], (8,), 0, "needs a NumPy array"),
        (X.view("c16"), (8, 1), 0, "1, 2, 4 or 8 bytes"),
        (X[:0], (8, 8), 0, "every size"),
        (X.T, (8, 8), 0, "contiguous"),
        (X[:, 1:], (8, 8), 0, "aligned to 16"),
        (X.reshape(-1, 4), (8, 8), 0, "multiples of 16"),
        (X[::-1], (8, 8), 0, "negative"),
        (X, (257, 8), 0, "1 to 256"),
        (X, (8, 4), 0, "multiple of 16"),
        (X, (8, 8), 16, "0, 32, 64 or 128"),
        (X, (8, 64), 64, "fit within the swizzle"),
    ],
)
def test_tensor_maps_obey_the_driver(array, box, swizzle, message):
    with pytest.raises(ArgumentError, match=message):
        sim.TensorMap(array, box, swizzle)
