"""Integer and bit instructions, against Python's unbounded integers."""

import itertools

import numpy as np
import pytest
from sim.ptx_text import evaluate, run

TYPES = ["s16", "s32", "s64", "u16", "u32", "u64"]


def dtype_of(name):
    return np.dtype(f"{'i' if name[0] == 's' else 'u'}{int(name[1:]) // 8}")


def wrapped(values, name):
    return np.array([value % 2 ** int(name[1:]) for value in values], f"u{int(name[1:]) // 8}").view(dtype_of(name))


def samples(name, seed):
    """Every pair of edge values, for seeds 0 and 1, then random values of every size."""
    bits, rng = int(name[1:]), np.random.default_rng(seed)
    edges = [0, 1, -1, 2, 7, -7, 2 ** (bits - 1), 2 ** (bits - 1) - 1]
    paired = [pair[seed % 2] for pair in itertools.product(edges, edges)]
    return wrapped(paired + [int(rng.integers(-(2**63), 2**63)) >> int(rng.integers(64)) for _ in range(190)], name)


def amounts(seed):
    return np.append(np.random.default_rng(seed).integers(0, 70, 250), [255, 256, 2**31, 2**32 - 1]).astype(np.uint32)


def check(opcode, result, reference, *operands):
    want = wrapped([reference(*row) for row in zip(*(operand.tolist() for operand in operands))], result)
    np.testing.assert_array_equal(evaluate(opcode, want.dtype, *operands), want, opcode)


def truncating_division(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@pytest.mark.parametrize("name", TYPES)
def test_arithmetic(name):
    bits, (a, b, c) = int(name[1:]), (samples(name, seed) for seed in range(3))
    check(f"add.{name}", name, lambda a, b: a + b, a, b)
    check(f"sub.{name}", name, lambda a, b: a - b, a, b)
    check(f"min.{name}", name, min, a, b)
    check(f"max.{name}", name, max, a, b)
    check(f"mul.lo.{name}", name, lambda a, b: a * b, a, b)
    check(f"mul.hi.{name}", name, lambda a, b: a * b >> bits, a, b)
    check(f"mad.lo.{name}", name, lambda a, b, c: a * b + c, a, b, c)
    check(f"mad.hi.{name}", name, lambda a, b, c: (a * b >> bits) + c, a, b, c)
    check(f"sad.{name}", name, lambda a, b, c: abs(a - b) + c, a, b, c)
    check(f"div.{name}", name, truncating_division, a[b != 0], b[b != 0])
    check(f"rem.{name}", name, lambda a, b: a - b * truncating_division(a, b), a[b != 0], b[b != 0])
    check(f"shr.{name}", name, lambda a, n: a >> min(n, 64), a, amounts(0))
    check(f"shl.b{bits}", name, lambda a, n: a << min(n, 64), a, amounts(0))
    if bits < 64:
        wide = f"{name[0]}{2 * bits}"
        check(f"mul.wide.{name}", wide, lambda a, b: a * b, a, b)
        check(f"mad.wide.{name}", wide, lambda a, b, c: a * b + c, a, b, samples(wide, 2))
    if name[0] == "s":
        check(f"abs.{name}", name, abs, a)
        check(f"neg.{name}", name, lambda a: -a, a)


@pytest.mark.parametrize("name", TYPES)
def test_comparison_and_selection(name):
    a, b = samples(name, 0), samples(name, 1)
    tests = {"eq": a == b, "ne": a != b, "lt": a < b, "le": a <= b, "gt": a > b, "ge": a >= b}
    if name[0] == "u":
        tests |= {"lo": a < b, "ls": a <= b, "hi": a > b, "hs": a >= b}
    for test, want in tests.items():
        np.testing.assert_array_equal(evaluate(f"setp.{test}.{name}", bool, a, b), want)
    odd = a % 2 == 1
    np.testing.assert_array_equal(evaluate(f"setp.lt.xor.{name}", bool, a, b, odd), (a < b) ^ odd)
    np.testing.assert_array_equal(evaluate(f"set.lt.f32.{name}", "f4", a, b), a < b)
    check(f"set.lt.or.s32.{name}", "s32", lambda a, b, c: -(a < b or c), a, b, odd)
    check(f"selp.{name}", name, lambda a, b, c: a if c else b, a, b, odd)
    check(f"slct.{name}.s32", name, lambda a, b, c: a if c >= 0 else b, a, b, samples("s32", 2))


@pytest.mark.parametrize("source", ["s8", "u8", *TYPES])
def test_conversion(source):
    a = samples(source, 0)
    for result in ["s8", "u8", *TYPES]:
        limits = np.iinfo(dtype_of(result))
        check(f"cvt.{result}.{source}", result, int, a)
        check(f"cvt.sat.{result}.{source}", result, lambda a, limits=limits: max(min(a, limits.max), limits.min), a)
    check(f"cvt.s8.{source}", "s32", lambda a: (a + 128) % 256 - 128, a)


@pytest.mark.parametrize("bits", [32, 64])
def test_bit_fields(bits):
    name, signed = f"u{bits}", f"s{bits}"
    a, b, start, length = samples(name, 0), samples(name, 1), amounts(0), amounts(1)

    def extract_signed(a, start, length):
        start, length = start % 256, length % 256
        return sum((a >> min(start + min(i, length - 1), bits - 1) & 1) << i for i in range(bits)) if length else 0

    def insert(a, b, start, length):
        mask = (1 << length % 256) - 1 << start % 256
        return b & ~mask | a << start % 256 & mask

    check(f"bfe.{name}", name, lambda a, start, n: a >> start % 256 & (1 << n % 256) - 1, a, start, length)
    check(f"bfe.{signed}", signed, extract_signed, a, start, length)
    check(f"bfi.b{bits}", name, insert, a, b, start, length)
    check(f"popc.b{bits}", "u32", int.bit_count, a)
    check(f"clz.b{bits}", "u32", lambda a: bits - a.bit_length(), a)
    check(f"bfind.{signed}", "u32", lambda a: max(a, ~a).bit_length() - 1, samples(signed, 0))
    check(f"bfind.shiftamt.{name}", "u32", lambda a: bits - a.bit_length() if a else -1, a)
    check(f"brev.b{bits}", name, lambda a: int(f"{a:0{bits}b}"[::-1], 2), a)
    check(f"xor.b{bits}", name, lambda a, b: a ^ b, a, b)
    check(f"not.b{bits}", name, lambda a: ~a, a)
    check(f"cnot.b{bits}", name, lambda a: a == 0, a)


def test_word_shuffling():
    a, b, c = (samples("u32", seed) for seed in range(3))

    def permute(a, b, selector):
        source, nibbles = (b << 32 | a).to_bytes(8, "little"), [selector >> 4 * i & 15 for i in range(4)]
        return int.from_bytes([255 * (source[n - 8] > 127) if n > 7 else source[n] for n in nibbles], "little")

    check("prmt.b32", "u32", permute, a, b, c)
    check("prmt.b32.f4e", "u32", lambda a, b, c: (b << 32 | a) >> 8 * (c % 4), a, b, c)
    check("shf.l.wrap.b32", "u32", lambda a, b, n: (b << 32 | a) << n % 32 >> 32, a, b, amounts(0))
    check("shf.r.clamp.b32", "u32", lambda a, b, n: (b << 32 | a) >> min(n, 32), a, b, amounts(0))
    check("bmsk.clamp.b32", "u32", lambda at, n: (1 << min(n, 32)) - 1 << min(at, 32), amounts(0), amounts(1))
    check("szext.wrap.u32", "u32", lambda a, n: a % (1 << n % 32), a, amounts(0))
    table = (0xF0 & 0xCC | ~0xAA) & 0xFF
    np.testing.assert_array_equal(evaluate("lop3.b32", "u4", a, b, c, hex(table)), a & b | ~c)


def test_saturating_and_packed_arithmetic():
    a, b, c = (samples("s32", seed) for seed in range(3))
    check("add.sat.s32", "s32", lambda a, b: max(min(a + b, 2**31 - 1), -(2**31)), a, b)
    check("max.relu.s32", "s32", lambda a, b: max(a, b, 0), a, b)
    check("mul24.hi.u32", "u32", lambda a, b: (a % 2**24) * (b % 2**24) >> 16, a, b)
    np.testing.assert_array_equal(evaluate("add.s16x2", "i4", a, b).view("i2"), a.view("i2") + b.view("i2"))
    products = (a.view("i1").astype("i4") * b.view("u1")).reshape(-1, 4).sum(1, dtype="i4")
    np.testing.assert_array_equal(evaluate("dp4a.s32.u32", "i4", a, b, c), products + c)
    packed = evaluate("cvt.pack.sat.s16.s32", "i4", a, b).view("i2").reshape(-1, 2)
    np.testing.assert_array_equal(packed, np.clip(np.stack([b, a], 1), -(2**15), 2**15 - 1))


@pytest.mark.parametrize(("name", "reference"), [("add", np.add), ("sub", np.subtract)])
def test_carries_chain_two_words_into_one(name, reference):
    a, b, out = samples("u64", 0)[:128], samples("u64", 1)[:128], np.zeros(128, "u8")
    body = f"""mad.wide.u32 %at, %t, 8, %a0; ld.global.v2.u32 {{%r0, %r1}}, [%at];
        mad.wide.u32 %at, %t, 8, %a1; ld.global.v2.u32 {{%r2, %r3}}, [%at];
        {name}.cc.u32 %r4, %r0, %r2; {name}c.u32 %r5, %r1, %r3; mov.b64 %d0, {{%r4, %r5}};
        mad.wide.u32 %at, %t, 8, %a2; st.global.u64 [%at], %d0;"""
    run(body, a, b, out, threads=128)
    np.testing.assert_array_equal(out, reference(a, b))
