"""Every example agrees with the interpreter, at sizes that Hypothesis draws, with its arrays against guard pages."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest
from cpu.kit import ARCHES, agrees, random
from hypothesis import given, settings
from hypothesis import strategies as st

from tkdsl.runtime.signature import parse_signature

FILES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))
NAMES = [file.stem for file in FILES if re.search(r"^@tk\.kernel\(example", file.read_text(), re.MULTILINE)]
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


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=settings.default.max_examples // 5)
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


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("name", ["matmul", "attention_tiled", "layer_norm"])
def test_halves_on_each_vector_unit(name, arch):
    kernel = example(name)
    agrees(kernel, *arguments(kernel, {"B": 1, "H": 2, "M": 77, "K": 131, "N": 275}.get, np.float16), arch=arch)


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize("shape", [(1, 300, 270), (270, 300, 1), (13, 1100, 299), (531, 601, 587)], ids=str)
def test_matmul_in_each_layout(shape, orders):
    a, b = (np.asarray(random(shape[i : i + 2]), order=orders[i]) for i in (0, 1))
    agrees(example("matmul"), a, b)


@pytest.mark.parametrize("shape", [(0, 5, 7), (5, 0, 7), (5, 7, 0), (1, 1, 1), (40, 0, 300)], ids=str)
def test_matmul_of_nearly_nothing(shape):
    agrees(example("matmul"), random(shape[:2]), random(shape[1:]))


@pytest.mark.parametrize("tiles", [{"m": 1, "n": 1, "k": 1}, {"m": 7, "n": 100, "k": 33}], ids=str)
def test_pinned_tiles(tiles):
    agrees(example("matmul"), random((45, 70)), random((70, 130)), random((130,)), schedule={"tiles": tiles})
