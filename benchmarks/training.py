"""Forward and backward passes together on the host: derived gradients beside torch's own. Needs Linux.

Memory is the rise of the resident set during one pass, less the output and the gradients.
"""

import argparse
import functools
import runpy
from pathlib import Path

import timing
import torch
import torch.nn.functional as F
from memory import peak_bytes

import tkdsl as tk


def example(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))[name]


def normal(*shape, scale=1):
    return (torch.randn(shape) * scale).requires_grad_()


def attention(heads, tokens, head, causal):
    ours = functools.partial(example("attention"), causal=causal)
    theirs = functools.partial(F.scaled_dot_product_attention, is_causal=causal)
    return ours, theirs, [normal(1, heads, tokens, head) for _ in range(3)]


def layer_norm(rows, width):
    @tk.kernel
    def ours(x, weight, bias):
        centred = x - x.mean(axis=1, keepdims=True)
        return centred * tk.rsqrt((centred * centred).mean(axis=1, keepdims=True) + 1e-5) * weight + bias

    def theirs(x, weight, bias):
        return F.layer_norm(x, (width,), weight, bias)

    return ours, theirs, [normal(rows, width), normal(width), normal(width)]


def embedding(tokens, vocabulary, width):
    @tk.kernel
    def ours(ids, table):
        return table[ids]

    return ours, F.embedding, [torch.randint(vocabulary, (tokens,)), normal(vocabulary, width)]


def swiglu(rows, width):
    @tk.kernel
    def ours(gate, up):
        return tk.silu(gate) * up

    return ours, lambda gate, up: F.silu(gate) * up, [normal(rows, width), normal(rows, width)]


def swiglu_mlp(tokens, width, hidden):
    @tk.kernel
    def ours(x, gate, up, down):
        return (tk.silu(x @ gate.T) * (x @ up.T)) @ down.T

    def theirs(x, gate, up, down):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    shapes = (hidden, width), (hidden, width), (width, hidden)
    return ours, theirs, [normal(tokens, width), *(normal(*shape, scale=shape[1] ** -0.5) for shape in shapes)]


def linear_cross_entropy(tokens, width, vocabulary):
    def theirs(x, weight, labels):
        return F.cross_entropy(F.linear(x, weight), labels, reduction="none")

    inputs = [normal(tokens, width), normal(vocabulary, width, scale=width**-0.5), torch.randint(vocabulary, (tokens,))]
    return example("linear_cross_entropy"), theirs, inputs


# For each row: its maker, that function's arguments, and the target for the ratio.
ROWS = {
    **{
        f"Attention 8 x 2048 x {head}{', causal' if causal else ''}": (attention, (8, 2048, head, causal), 1.15)
        for head in (64, 128)
        for causal in (False, True)
    },
    "Layer norm 4096 x 4096": (layer_norm, (4096, 4096), 1),
    "Layer norm 8192 x 768": (layer_norm, (8192, 768), 1),
    "Embedding of 8192 tokens from 32000 x 768": (embedding, (8192, 32000, 768), 1),
    "Embedding of 16384 tokens from 1024 x 768": (embedding, (16384, 1024, 768), 1),
    "SwiGLU 2048 x 4096": (swiglu, (2048, 4096), 1),
    "SwiGLU MLP 1024 x 768 x 2048": (swiglu_mlp, (1024, 768, 2048), 1),
    "Linear + cross-entropy 2048 x 256 x 16384": (linear_cross_entropy, (2048, 256, 16384), 1),
    "Linear + cross-entropy 1024 x 768 x 16384": (linear_cross_entropy, (1024, 768, 16384), 1),
}


def passes(ours, theirs, inputs):
    """For each rival, a function that makes both."""
    wanted, grad = [x for x in inputs if x.requires_grad], torch.randn_like(theirs(*inputs))

    def both(function):
        out = function(*inputs)
        return out, *torch.autograd.grad(out, wanted, grad)

    return {"tkdsl": functools.partial(both, ours), "torch": functools.partial(both, theirs)}


def check(runs):
    for ours, theirs in zip(*(run() for run in runs.values()), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-5 * theirs.abs().max().item())


def extra_bytes(run):
    run()
    rise, results = peak_bytes(run)
    return max(rise - sum(x.nbytes for x in results), 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", metavar="TEXT", help="just the rows whose name contains this")
    timing.add_options(parser)
    options = parser.parse_args()
    timing.set_conditions(options)
    torch.manual_seed(0)
    print("| Forward and backward, float32 | tkdsl | torch | Ratio | Target |\n|---|---|---|---|---|")
    for name, (make, sizes, target) in ROWS.items():
        if options.only.lower() in name.lower():
            check(runs := passes(*make(*sizes)))
            ours, theirs = timing.best_times(runs, options).values()
            verdict = f"{target:.2f}" + ("" if theirs / ours >= target else ": missed")
            print(
                f"| {name} | {ours * 1e3:.1f} ms | {theirs * 1e3:.1f} ms | {theirs / ours:.2f} | {verdict} |",
                flush=True,
            )
    if options.only.lower() in (name := "Extra memory, attention 1 x 16,384 x 64, causal").lower():
        cells = [f"{extra_bytes(run) / 1e6:.1f} MB" for run in passes(*attention(1, 16384, 64, True)).values()]
        print(f"| {name} | {' | '.join(cells)} | | |")


if __name__ == "__main__":
    main()
