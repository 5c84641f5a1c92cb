"""One view passed as two arguments, and arrays that must never be written."""

import tracemalloc

import numpy as np
import pytest
from frontend.kit import assert_same, counting
from support import require

import tkdsl as tk

everywhere = pytest.mark.parametrize("on", ["interpreter", "cpu", "sim"])


def mirror(source, target):
    for t in tk.grid(tk.tiles(len(source))):
        target[t] = source[len(source) - 1 - t.index]


def transpose(source, target):
    for m, n in tk.grid(tk.tiles(len(source)), tk.tiles(len(source))):
        target[m, n] = source[n, m].T


def smooth(source, target):
    for t in tk.grid(tk.tiles(len(source))):
        target[t] = source[t] + tk.padded(source)[t - 1]


def shift(source, target):
    for i in range(1, len(source)):
        target[i] = source[i - 1]


def exchange(source, target):
    target[:10] = source[10:20]
    target[10:20] = source[:10]
    return source


def less_the_first(source, target):
    for i in tk.grid(len(source)):
        for t in tk.tiles(source.shape[1]):
            target[i, t] = source[i, t] - source[i, 0]


@everywhere
@pytest.mark.parametrize("program", [mirror, transpose, smooth, shift, exchange, less_the_first])
@pytest.mark.sampled(7)
def test_a_source_that_is_also_the_target_is_read_from_a_copy(on, program):
    x, expected = counting(70, 70), counting(70, 70)
    returned = tk.kernel(program).on("interpreter")(x, expected)
    assert_same(tk.kernel(program).on(on)(x, x), returned)
    assert_same(x, expected)


def test_work_in_place_makes_no_copy():
    @tk.kernel
    def centre(source, target):
        for m in tk.grid(tk.tiles(len(source))):
            total = tk.zeros((m,))
            for n in tk.tiles(source.shape[1]):
                total += source[m, n].sum(-1)
            for n in tk.tiles(source.shape[1]):
                target[m, n] = source[m, n] - total[:, None] / source.shape[1]

    centre(x := counting(1000, 1000), x)
    tracemalloc.start()
    centre(x := np.tile(x, (8, 1)), x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * x.nbytes and abs(x.mean(-1)).max() < 1e-2


def test_two_written_names_share_their_updates_unless_they_might_race():
    @tk.kernel
    def both(a, b, *, flip):
        for t in tk.grid(tk.tiles(len(a))):
            a[t] += 1
            b[t] = 2 * a[len(a) - 1 - t.index if flip else t]

    both(x := counting(70), x, flip=False)
    assert_same(x, 2 * counting(70) + 2)
    with pytest.raises(tk.ArgumentError, match="one array"):
        both(x, x, flip=True)


def relay(source, target):
    target[...] = 5
    return source * 1


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_torch_compile_neither_makes_nor_breaks_aliases(backend):
    """Inductor drops a clone and passes the same memory twice; functionalisation adds a clone."""
    torch = require("torch")
    mirrored, relayed = tk.kernel(mirror), tk.kernel(relay)

    def step(a, b, c, d):
        mirrored(a.clone(), a)
        mirrored(b[1:].clone(), b[:-1])
        return relayed(c.clone(), c), relayed(d, d)

    torch.compiler.reset()
    ours, theirs = ([torch.arange(5000.0) for _ in range(4)] for _ in range(2))
    returned = torch.compile(step, backend=backend, fullgraph=True)(*ours)
    torch.testing.assert_close([*returned, *ours], [*step(*theirs), *theirs], rtol=0, atol=0)


class Immutable:
    """As JAX's arrays are: its capsule is from before DLPack could say so."""

    def __init__(self, array):
        self.array = array
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, stream=None, **_):
        return self.array.__dlpack__()

    def __setitem__(self, index, value):
        raise TypeError("immutable")


class Mutable(Immutable):
    def __setitem__(self, index, value):
        self.array[index] = value


def frozen(array):
    view = array.view()
    view.flags.writeable = False
    return view


@tk.kernel
def add_into(x, y):
    x += y


@pytest.mark.parametrize("wrap", [Immutable, frozen])
def test_an_immutable_array_is_read_and_never_written(wrap):
    memory, total = counting(4), counting(4)
    add_into(total, wrap(memory))
    for other in (total, memory, require("torch").ones(4, requires_grad=True)):
        with pytest.raises(tk.ArgumentError, match="`x`, which is read-only"):
            add_into(wrap(memory), other)
    assert_same(memory, counting(4))
    add_into(Mutable(memory), total)
    assert_same(memory, 3 * counting(4))
