"""A compiled graph is one program and one call, whatever it stores, and however its sizes change."""

import copy
import itertools
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from pytorch.eager import Compiled, assert_like_eager
from torch import nn, randn
from torch.testing import assert_close

import tkdsl as tk
from tkdsl.backends.cpu.backend import Cpu
from tkdsl.runtime.backends import find_backend
from tkdsl.runtime.graphs.arena import share_by_liveness
from tkdsl.runtime.graphs.callees import Callee, Layout
from tkdsl.runtime.graphs.graph import Graph, Node, Place


class Layer(nn.Module):
    """It has enough ops for the back end to trace just one copy."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, past):
        self.calls += 1
        for _ in range(8):
            x = x.t().t()
        x = self.linear(x).tanh() + x
        return x, torch.cat([past, x])


class Decoder(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(layers))

    def forward(self, x, pasts):
        caches = []
        for layer, past in zip(self.layers, pasts):
            x, cache = layer(x, past)
            caches.append(cache)
        return x, caches


@torch.no_grad()
def test_layers_compile_once_and_a_growing_cache_takes_two_graphs(monkeypatch):
    built, build = [], Cpu.build
    monkeypatch.setattr(Cpu, "build", lambda *args: built.append(args) or build(*args))
    model = Decoder(8)
    twin, ours, theirs = copy.deepcopy(model), *([torch.empty(0) for _ in model.layers] for _ in range(2))
    compiled = Compiled(twin)
    for rows in (5, 1, 1, 1):
        x, version = randn(rows, 8), twin.layers[3].calls._version
        (found, ours), (wanted, theirs) = compiled(x, ours), model(x, theirs)
        assert_close((found, ours, twin.state_dict()), (wanted, theirs, model.state_dict()))
        assert twin.layers[3].calls._version > version
    assert [(report.calls, report.left) for report in compiled.reports] == [(1, {})] * 2
    assert len(compiled.kernels) >= 4 * len(model.layers) and len(built) <= 5


def test_temporaries_share_memory_unless_they_are_alive_together():
    uses = [[0, 1], [1, 2], [1, 2, 3], [3, 4], [4, 5]]
    parts = share_by_liveness(uses, {1: 100, 2: 10, 3: 100, 4: 10})
    assert len({parts[1], parts[2], parts[3]}) == 3 and parts[4] == parts[2]


def test_torchs_ops_in_parallel_branches_split_the_call_once():
    def program(x, y):
        return (x * 2).lgamma().sin() + (y * 3).lgamma().cos()

    compiled = assert_like_eager(program, randn(5), randn(5))
    assert compiled.left == {"lgamma"} and compiled.reports[0].calls == 2


def cache_update(cache, at, new):
    before = cache.sum(0)
    cache.index_copy_(0, at, new * 2)
    at += 1
    return before, cache @ new.T


def test_a_cache_is_updated_in_place():
    compiled = assert_like_eager(cache_update, randn(6, 4), torch.tensor([2]), randn(1, 4))
    assert not compiled.left and compiled.reports[0].calls == 1
    assert sum(kernel.ops.count("aten.copy_") for kernel in compiled.kernels) == 1  # of `at` alone


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)


def transposed_in_place(x):
    x.copy_(x.T.clone())
    return x.lgamma()


def read_after_update(x, at):
    updated = x.index_fill(0, at, 7)
    old = x.lgamma() + x.unfold(1, 2, 2).sum((1, 2))[:, None]
    x.copy_(updated)
    return old, updated


def read_as_bits(x, at):
    late = (x * 2).lgamma() + x.view(torch.int32).sign()
    x[at] = -x[at]
    return late


def shifted(x):
    x[1:] = x[:-1] * 2 + x.unfold(0, 2, 1).sum(-1)


@pytest.mark.parametrize(
    "program, make",
    [
        (swap, lambda: (randn(3, 1, 4), randn(3, 1, 4))),
        (transposed_in_place, lambda: (randn(40, 40),)),
        (read_after_update, lambda: (randn(5, 4), torch.tensor([1, 3]))),
        (read_as_bits, lambda: (randn(5, 4), torch.tensor([1]))),
        (shifted, lambda: (randn(300),)),
    ],
)
@pytest.mark.sampled(2)
def test_stores_wait_for_every_reader_of_the_old_value(program, make):
    assert_like_eager(program, *make())


def test_inputs_that_come_to_overlap_get_eagers_answer():
    def program(x, y):
        x += 1
        return y * 2

    compiled, both = assert_like_eager(program, randn(4), randn(4)), torch.zeros(5)
    assert compiled(both[:4], both[1:]).tolist() == [2, 2, 2, 0]


@pytest.mark.parametrize("traced", [(0, 2), (0, 4)], ids=["overlapping", "apart"])
def test_inputs_that_were_traced_in_one_storage_may_move(traced):
    def program(x, y):
        x += 1
        return y * 2

    compiled = Compiled(program)
    for starts in (traced, (1, 0), (4, 0), traced):
        ours, theirs = torch.arange(8.0), torch.arange(8.0)
        found, wanted = (run(*(x[i : i + 4] for i in starts)) for run, x in ((compiled, ours), (program, theirs)))
        assert_close((found, ours), (wanted, theirs))
    assert_like_eager(program, randn(4), randn(4), compiled=compiled)


def test_a_gradient_uses_the_value_that_an_input_had_before_it_was_overwritten():
    def program(x, state):
        y = x * state[1:].exp()
        state += 1
        return y

    compiled, x, state = Compiled(program), randn(3, requires_grad=True), torch.zeros(4)
    first, second = compiled(x, state), compiled(x, state)
    assert_close(torch.autograd.grad(first, x, torch._neg_view(torch.ones(3)))[0], -torch.ones(3))
    assert_close(torch.autograd.grad(second.sum(), x)[0], torch.ones(3).exp())


def test_an_op_with_nothing_to_do_still_gives_a_copy():
    assert_like_eager(lambda x: nn.functional.channel_shuffle(x, 1), randn(1, 2, 3, 3))


@pytest.mark.thorough
def test_a_backward_pass_frees_saved_tensors_as_it_goes():
    def program(xs):
        return sum((x * 2).cumsum(1).sin().sum() for x in xs)

    xs = [randn(1 << 20, 8, requires_grad=True) for _ in range(4)]
    wanted, compiled = torch.autograd.grad(program(xs), xs), Compiled(program)
    with torch.profiler.profile(profile_memory=True) as profile:
        found = torch.autograd.grad(compiled(xs), xs)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    assert 4 < peak / xs[0].nbytes < 6


@torch.no_grad()
def test_threads_get_their_own_temporaries():
    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256))
    compiled, inputs = Compiled(model), list(randn(8, 64, 256))
    wanted = list(map(compiled, inputs))
    assert_close(wanted[0], model(inputs[0]))
    with ThreadPoolExecutor(4, initializer=torch.set_grad_enabled, initargs=[False]) as pool:
        assert all(map(torch.equal, pool.map(compiled.run, inputs * 4), wanted * 4))


def increment(x):
    x += 1


def test_a_signal_stops_a_long_call_of_short_kernels():
    def interrupt(*_):
        if x[0]:  # Then the native call has begun.
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise KeyboardInterrupt

    x, count = torch.zeros(1 << 22), 10_000
    callee = Callee(tk.kernel(increment), {}, lambda: ([Layout(tk.float32, x.shape, (1,))], []), find_backend("cpu"))
    graph = Graph([Node(callee, (), [Place(0, 0)])] * count, 1, [], lambda: [0], ())
    previous = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.02, 0.02)
    with pytest.raises(KeyboardInterrupt):
        graph.run((), [x.data_ptr()])
    signal.signal(signal.SIGVTALRM, previous)
    assert 0 < x[0] < count


def test_a_failed_check_stops_the_call_and_the_next_one_works():
    def program(table, at, w, total):
        total += (table[at] @ w).sum()

    compiled, table, w, total = Compiled(program), randn(5, 4), randn(4, 4), torch.zeros(())
    with pytest.raises(IndexError, match="7"):
        compiled(table, torch.tensor([1, 7]), w, total)
    assert total == 0
    assert_like_eager(program, table, torch.tensor([1, 2]), w, total, compiled=compiled)


def test_a_kernel_of_the_users_joins_the_call_and_sees_its_constants_change():
    scale = 2
    scaled = tk.kernel(lambda x, shift: (x * scale + shift, x.sum(0)))

    def program(x):
        y, total = scaled(x.sin().T, 0.5)
        return y.cos() + total

    compiled = assert_like_eager(program, randn(5, 3))
    scale = 3
    assert_like_eager(program, randn(5, 3), compiled=compiled)
    assert [(report.calls, report.left) for report in compiled.reports] == [(1, {})]


def test_sizes_that_do_not_compile_later_run_in_torch(monkeypatch, caplog):
    def program(x, w):
        x[0] = 1
        return (x @ w).view(-1, 2, 3).softmax(-1) + torch.arange(3)

    def refuse(*args):
        raise tk.CompileError("out of order")

    compiled, w = Compiled(program, dynamic=True), randn(4, 6)
    assert_like_eager(program, randn(5, 4), w, compiled=compiled)
    monkeypatch.setattr(Cpu, "build", refuse)
    assert_like_eager(program, randn(70_000, 4), w, compiled=compiled.run)
    assert "out of order" in caplog.text and "out of order" in str(compiled.reports[0])
