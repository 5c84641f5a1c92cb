"""Signatures, such as `f16[M, K=4096]:T, f32`."""

import contextlib
import inspect

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tkdsl as tk
from tkdsl.runtime.signature import Entry, formals_of, parse_signature


def arguments_of(text, function):
    return [a.value for a in formals_of(text, list(inspect.signature(function).parameters.values())).arguments]


def test_every_form():
    signature = parse_signature(" F16[M,K = 4096 , 128]:T,\n bfloat16[K]:ANY, i32, None, u8[], ")
    assert signature.entries == (
        Entry(tk.float16, ("M", "K", 128), "t"),
        Entry(tk.bfloat16, ("K",), "any"),
        Entry(tk.int32, None),
        Entry(None, None),
        Entry(tk.uint8, ()),
    )
    assert signature.tuned == {"K": 4096}


def test_a_name_is_one_size_and_the_suffix_sets_the_layout():
    a, b, c = arguments_of("f16[M, K], f16[K, 8]:T, f16[M]:any", lambda a, b, c: None)
    assert a.shape[1] == b.shape[0] != a.shape[0] == c.shape[0] and b.shape[1] == 8
    assert [(x.type.contiguous, x.type.aligned) for x in (a, b, c)] == [(1, True), (0, True), (None, False)]


def test_parameters_with_defaults_may_be_left_off():
    _, bias, scale = arguments_of("f32[N]", lambda x, bias=None, scale=0.5: None)
    assert bias is None and scale.dtype is tk.float64


@pytest.mark.parametrize("text", ["f32[N]", "f32, f32, f32"])
def test_the_count_must_suit_the_kernel(text):
    with pytest.raises(tk.ArgumentError, match=r"takes 2 run-time parameters \(a, b\)"):
        arguments_of(text, lambda a, b: None)


@pytest.mark.parametrize(
    "before, after, problem",
    [
        ("f16[M, K", "", "ends too soon"),
        ("f16[M], ", "fp16[M]", "`fp16` is no dtype"),
        ("f16[M ", "K]", "not expected"),
        ("f16[", "-1]", "not expected"),
        ("f16", "(M, K)", "not expected"),
        ("f16[M=1], f16[", "M=2]", "already 1"),
        ("f16[M]:", "T", "does not apply"),
        ("f16[M, K]:", "F", "does not apply"),
    ],
)
def test_a_mistake_is_pointed_at(before, after, problem):
    with pytest.raises(tk.ArgumentError, match=problem) as caught:
        parse_signature(before + after)
    assert caught.value.message.splitlines()[-1] == "    " + " " * len(before) + "^" and caught.value.hint


@settings(max_examples=200)
@given(st.lists(st.sampled_from(["f16", "none", "M", "7", "[", "]", ",", "=", ":", "T", " ", "é", "9" * 30])))
def test_any_text_is_parsed_or_refused(pieces):
    with contextlib.suppress(tk.ArgumentError):
        entries = parse_signature("".join(pieces)).entries
        assert len(entries) <= pieces.count("f16") + pieces.count("none")
