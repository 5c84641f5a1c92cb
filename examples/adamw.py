"""AdamW over all of a model's parameters. Lists of any length and any shapes share one launch, and one compile."""

import numpy as np

import tkdsl as tk

TOLERANCE = 1e-5


@tk.kernel(example="[f32[N=786432]] * 148, [f32[N]] * 148, [f32[N]] * 148, [f32[N]] * 148, f32, i32")
def adamw(parameters, gradients, means, squares, rate, step, *, betas=(0.9, 0.999), eps=1e-8, decay=0.01):
    step_size, correction = rate / (1 - betas[0] ** step), (1 - betas[1] ** step) ** -0.5
    for p, g, m, v in zip(parameters, gradients, means, squares):
        m += (1 - betas[0]) * (g - m)
        v += (1 - betas[1]) * (g * g - v)
        p[...] = p * (1 - rate * decay) - step_size * m / (tk.sqrt(v) * correction + eps)


def reference(parameters, gradients, means, squares, rate, step, betas=(0.9, 0.999), eps=1e-8, decay=0.01):
    """The members of all four lists, as the step leaves them."""
    means = [betas[0] * m + (1 - betas[0]) * g for m, g in zip(means, gradients)]
    squares = [betas[1] * v + (1 - betas[1]) * g * g for v, g in zip(squares, gradients)]
    updates = [m / (1 - betas[0] ** step) / (np.sqrt(v / (1 - betas[1] ** step)) + eps) for m, v in zip(means, squares)]
    return (*(p - rate * (decay * p + u) for p, u in zip(parameters, updates)), *gradients, *means, *squares)


def gpt2_shapes(layers=12, width=768, vocabulary=50257, context=1024):
    linears = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    layer = [(width,)] * 4 + [shape for linear in linears for shape in (linear, linear[1:])]
    return [(vocabulary, width), (context, width), *layer * layers, (width,), (width,)]


def inputs(draw, layers=1, width=8, vocabulary=601, context=5):
    shapes = gpt2_shapes(layers, width, vocabulary, context)
    parameters, gradients, means, roots = ([draw.normal(*x, dtype=np.float32) for x in shapes] for _ in range(4))
    return parameters, gradients, means, [root * root + 0.01 for root in roots], 0.01, 3


if __name__ == "__main__":
    from demo import Draw, compare

    compare(adamw, reference, *inputs(Draw()), tolerance=TOLERANCE)
