"""A SwiGLU MLP whose hidden layer is cut among the ranks. Each pass, forward or backward, takes one all-reduce.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/tensor_parallel.py

It uses NCCL and one GPU for each rank, or gloo where there are too few.
"""

import torch
import torch.distributed as dist

import tkdsl as tk


@tk.kernel
def swiglu(x, gate, up, down):
    """On a share of the hidden layer, this is one rank's term of the result. Its gradient is derived."""
    return (tk.silu(x @ gate) * (x @ up)).astype(x.dtype) @ down


def summed(x):
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


class Copied(torch.autograd.Function):
    """Every rank uses all of `x`, so its gradient is the sum of theirs."""

    forward = staticmethod(lambda context, x: x.view_as(x))
    backward = staticmethod(lambda context, grad: summed(grad))


class Summed(torch.autograd.Function):
    """Every rank gets the sum, and goes on to the same loss."""

    forward = staticmethod(lambda context, x: summed(x))
    backward = staticmethod(lambda context, grad: grad)


def parallel_mlp(x, gate, up, down):
    """Each rank gives the same `x`, its columns of `gate` and `up`, and its rows of `down`."""
    return Summed.apply(swiglu(Copied.apply(x), gate, up, down)).to(x.dtype)


def check(device):
    torch.manual_seed(0)  # every rank makes the whole layer, to have something to compare with
    rank, ranks = dist.get_rank(), dist.get_world_size()
    dtype, tolerance = (torch.float16, 4e-3) if device.type == "cuda" else (torch.float32, 1e-5)

    def share(x, gate, up, down):
        return x, gate.chunk(ranks, 1)[rank], up.chunk(ranks, 1)[rank], down.chunk(ranks)[rank]

    shapes = (100, 128), (128, 192 * ranks), (128, 192 * ranks), (192 * ranks, 128)
    x, gate, up, down = whole = [
        (torch.randn(shape) / 8).to(device, dtype).float().requires_grad_() for shape in shapes
    ]
    mine = [part.detach().to(dtype).requires_grad_() for part in share(*whole)]
    expected, found = (torch.nn.functional.silu(x @ gate) * (x @ up)) @ down, parallel_mlp(*mine)
    grad = torch.randn(found.shape).to(found)
    theirs, ours = torch.autograd.grad(expected, whole, grad.float()), torch.autograd.grad(found, mine, grad)
    for got, wanted in zip((found, *ours), (expected, *share(*theirs))):
        torch.testing.assert_close(got.float(), wanted, rtol=0, atol=tolerance * wanted.abs().max().item())
    print(f"tensor-parallel MLP on {device}, rank {rank}: agrees with torch\n", end="")  # one write keeps it whole


if __name__ == "__main__":
    from demo import on_each_rank

    on_each_rank(check)
