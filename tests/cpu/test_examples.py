"""Every example agrees with the interpreter, at sizes that Hypothesis draws, with its arrays against guard pages."""

import importlib
import itertools
from pathlib import Path

import numpy as np
import pytest
from cpu.kit import ARCHES, agrees, random, sample
from hypothesis import given, settings
from hypothesis import strategies as st

from tkdsl.runtime.signature import parse_signature

FILES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))
SOURCES = {file.stem: file.read_text() for file in FILES}
# Those with `inputs` of their own need them, and `tests/examples` runs them here.
NAMES = [name for name, text in SOURCES.items() if "\n@tk.kernel(example" in text and "\ndef inputs(" not in text]
BATCH_AXES = ("B", "H")
HEAD_SIZE = 24


def example(name):
    module = importlib.import_module(name)
    return next(item for item in vars(module).values() if getattr(item, "example", None))


def arguments(kernel, size_of, dtype):
    """The kernel's own signature, with its long fixed axes cut short. Integers are small positive indices."""
    arrays = []
    for seed, entry in enumerate(parse_signature(kernel.example).entries):
        shape = [size_of(size) if isinstance(size, str) else HEAD_SIZE if size > 32 else size for size in entry.shape]
        if entry.dtype.is_float:
            arrays.append(random(shape, dtype, seed) / 2)
        else:
            arrays.append(np.arange(np.prod(shape), dtype=entry.dtype).reshape(shape) % 30 + 1)
    return arrays


@pytest.mark.parametrize("name", sample(["attention_decode", "matmul", "softmax"], NAMES))
@settings(max_examples=settings.default.max_examples // 8)
@given(data=st.data())
def test_agrees_with_the_interpreter(name, data):
    """Lengths stay in two size classes, so that most draws reuse a compiled variant."""
    kernel, sizes = example(name), {}

    def size_of(axis):
        is_batch = axis in BATCH_AXES and "B" in kernel.example
        choices = st.integers(2, 3) if is_batch else st.integers(33, 256) | st.integers(257, 330)
        return sizes.get(axis) or sizes.setdefault(axis, data.draw(choices, label=axis))

    constants = {"causal": True} if "causal" in (kernel.__wrapped__.__kwdefaults__ or {}) else {}
    agrees(kernel, *arguments(kernel, size_of, np.float32), **constants)


@pytest.mark.parametrize(
    ("name", "arch"),
    sample([("attention_tiled", ARCHES[-1])], itertools.product(["matmul", "attention_tiled", "layer_norm"], ARCHES)),
)
def test_halves_on_each_vector_unit(name, arch):
    kernel = example(name)
    agrees(kernel, *arguments(kernel, {"B": 1, "H": 2, "M": 77, "K": 131, "N": 275}.get, np.float16), arch=arch)


@pytest.mark.parametrize("orders", sample(["CF", "FC"], ["CC", "FF"]))
@pytest.mark.parametrize("shape", [(1, 300, 270), (270, 300, 1), (13, 1100, 299), (531, 601, 587)], ids=str)
@pytest.mark.sampled(3)
def test_matmul_in_each_layout(shape, orders):
    a, b = (np.asarray(random(shape[i : i + 2]), order=orders[i]) for i in (0, 1))
    agrees(example("matmul"), a, b)


@pytest.mark.parametrize("shape", [(0, 5, 7), (5, 0, 7), (5, 7, 0), (1, 1, 1), (40, 0, 300)], ids=str)
@pytest.mark.sampled(2)
def test_matmul_of_nearly_nothing(shape):
    agrees(example("matmul"), random(shape[:2]), random(shape[1:]))
