"""Pinned schedules, the limits of the machine, and the generated file."""

import json

import attention_tiled
import matmul
import numpy as np
import pytest
import softmax
from codegen.common import arguments_for, assert_close, widened
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tkdsl as tk
from tkdsl.ir.parse import from_text
from tkdsl.ir.text import to_text
from tkdsl.lowering.schedule.schedule import PRODUCT_PLANS

attention = attention_tiled.attention_tiled


@pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")
@settings(max_examples=5)
@given(
    st.fixed_dictionaries(
        {
            "tiles": st.fixed_dictionaries({"m": st.sampled_from([48, 64]), "n": st.sampled_from([16, 40, 64])}),
            "warps": st.sampled_from([4, 8, 12]),
            "depth": st.integers(1, 3),
            "products": st.tuples(*[st.sampled_from(PRODUCT_PLANS[:-1])] * 2),
            "overlap": st.booleans(),
        }
    )
)
def test_any_legal_schedule_gives_the_right_answer(schedule):
    arguments = arguments_for("f16[1, 1, 150, 32], " * 3, {})
    try:
        result = attention.on("sim", schedule=schedule)(*arguments, causal=True)
    except tk.CompileError as error:
        assume("shared memory" not in error.message)
        raise
    assert_close(result, attention_tiled.reference(*widened(arguments), causal=True))


def test_the_reported_schedule_builds_the_same_source():
    built = matmul.matmul.compile(schedule=tk.Schedule(tiles={"n": 80}, depth=2))
    (launch,) = json.loads(json.dumps(built.report.to_dict()))["launches"]
    assert (launch["schedule"]["tiles"]["n"], launch["schedule"]["depth"]) == (80, 2)
    assert matmul.matmul.compile(schedule=launch["schedule"]).source == built.source
    assert "rings of 2" in str(built.report)
    assert to_text(from_text(built.ir)) == built.ir


@pytest.mark.parametrize(
    ("schedule", "error", "message"),
    [
        (
            {"tiles": {"m": 128, "n": 128, "k": 256}, "depth": 4},
            tk.CompileError,
            "524,352 bytes of shared memory, 291,904 more",
        ),
        ({"tiles": {"m": 2048, "n": 2048}}, tk.CompileError, "registers per thread"),
        ({"tiles": {"z": 64}}, tk.ArgumentError, "its tiles: m, n, k"),
        ({"warps": 6}, tk.ArgumentError, "can use 4, 8, 12"),
        ({"depth": 0}, tk.ArgumentError, "positive integer"),
        ({"products": ["rows", "rows"]}, tk.ArgumentError, "plans 2 products, but this grid has 1"),
        ({"products": ["diagonal"]}, tk.ArgumentError, "one plan for each product"),
        ({"stages": 3}, tk.ArgumentError, "is not a schedule"),
        ([{}, {}], tk.ArgumentError, "has 1 launches"),
    ],
)
def test_an_impossible_schedule_says_why(schedule, error, message):
    with pytest.raises(error, match=message):
        matmul.matmul.compile(schedule=schedule)


def test_an_unknown_architecture_lists_the_known_ones():
    with pytest.raises(tk.ArgumentError, match="sm_90a"):
        softmax.softmax.compile(arch="sm_35")


def test_a_product_that_misses_the_tensor_cores_is_a_located_warning_or_error():
    signature = "f16[M, K], f32[K, N]"
    with pytest.warns(tk.PerformanceWarning, match=r"misses the tensor cores(.|\n)*astype\(tk.float16\)") as caught:
        matmul.matmul.compile(signature)
    assert caught[0].filename == matmul.__file__
    with pytest.raises(tk.CompileError, match=r"a\[m, k\] @ b\[k, n\]"):
        tk.kernel(matmul.matmul, strict=True).compile(signature)


@tk.kernel
def größe(int, threadIdx, half):
    NAN = tk.empty_like(int)
    for tid in tk.grid(tk.tiles(int.shape[0])):  # */ %s \
        i = int[tid] * half  # ??/
        __syncthreads = shared = threadIdx[tid] + i
        NAN[tid] = tk.maximum(__syncthreads, shared * i)
    return NAN


def test_users_names_and_comments_cannot_break_the_cuda():
    x = np.arange(5, dtype=np.float32)
    assert größe.on("sim")(x, x, 2.0).tolist() == [0, 6, 24, 54, 96]


def test_the_source_reads_in_the_users_terms():
    source = attention.compile().source
    assert source.startswith("// attention_tiled(q: f16[B, H, N, 128], ")
    for expected in ("// producer", "// consumers", "float scores[64];", "weights = tk.exp(scores - new_top)"):
        assert expected in source
