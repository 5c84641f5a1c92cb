"""Random arguments for the calls of `calls.py`: at their own sizes, or at small ones for a rehearsal."""

import numpy as np

from tkdsl.runtime.signature import parse_signature

_SMALL = {"B": 2, "H": 2, "E": 2, "S": 3, "C": 40, "W": 6}  # Any other named size is at most `_LONGEST`.
_LONGEST = 72
_SMALL_BY_KERNEL = {
    "attention_paged": {"PAGES": 10, "P": 5},
    "attention_with_sinks": {"B": 1, "H": 4, "G": 2},
    "attention_with_block_mask": {"B": 1, "N": 256, "BLOCKS": 2},
    "paged_latent_decode": {"B": 1, "P": 2, "T": 2},
    "matmul_fp8": {"K": 256, "KB": 2, "NB": 1},
    "matmul_w4a16": {"K": 256, "BYTES": 128, "GROUPS": 2},
    "mlp": {"H": 136},
    "decoder_layer": {"K": 512, "H": 136},
    "quantise_to_int4": {"M": 3},
    "regrouped_softmax": {"N": 73},
    "sparse_matvec": {"Z": 500},
    "sinkhorn": {"B": 1},
}


def arguments_of(call, draw, is_small):
    """Floats are normal, and a matmul's last operand is scaled so that its result is too."""
    signature = parse_signature(call.signature)
    sizes = signature.tuned
    if is_small:
        sizes = {name: min(n, _SMALL.get(name, _LONGEST)) for name, n in sizes.items()}
        sizes |= _SMALL_BY_KERNEL.get(call.name, {})
    arrays = []
    for entry in signature.entries:
        shape, dtype = tuple(sizes.get(size, size) for size in entry.shape), entry.dtype
        array = draw.normal(*shape, dtype=dtype) if dtype.is_float else np.zeros(shape, dtype)
        arrays.append(array.reshape(*shape[:-2], shape[-1], shape[-2]).mT if entry.order == "t" else array)
    if fill := _FILLS.get(call.name):
        fill(draw, *arrays)
    return arrays


def _shrink(*weights):
    for weight in weights:
        weight *= weight.dtype.type(weight.shape[-1] ** -0.5)


def _labels(draw, x, *others):
    *weight, labels = others
    _shrink(*weight)
    labels[...] = draw.integers(0, len(weight[0]) if weight else x.shape[-1], *labels.shape)


def _equal_parts(starts, length):
    starts[...] = np.arange(len(starts)) * length // (len(starts) - 1)


def _pages(draw, q, cache, *others):
    table, lengths = others[-2:]
    table[...] = draw.order(len(cache))[: table.size].reshape(table.shape)
    lengths[...] = table.shape[1] * cache.shape[1]


def _sparse_matrix(draw, starts, columns, values, x):
    _equal_parts(starts, len(columns))
    columns[...] = draw.integers(0, len(x), len(columns))


def _block_mask(draw, q, k, v, mask):
    mask[...] = (draw.integers(0, 4, *mask.shape) == 0) | np.eye(mask.shape[-1], dtype=bool)


def _quantised(draw, x, w, scales):
    w[...], scales[...] = draw.bytes(*w.shape), draw.scales(*scales.shape)


def _state_space(draw, x, dt, a, b, c):
    dt[...], a[...] = np.abs(dt) / 16, -np.abs(a)


def _delta_rule(draw, q, k, v, decay, beta):
    _shrink(q, k)
    decay[...], beta[...] = -np.abs(decay) / 16, np.tanh(np.abs(beta))


def _saved_statistics(draw, q, k, v, out, d_out, lse):
    """The kernel only applies them, so they need be no more than plausible."""
    lse[...] = np.log(q.shape[2]) + 1


_FILLS = {
    **dict.fromkeys(
        ("cross_entropy", "linear_cross_entropy", "cross_entropy_with_options", "preference_loss"), _labels
    ),
    **dict.fromkeys(("attention_paged", "paged_latent_decode"), _pages),
    "attention_backward": _saved_statistics,
    "attention_decode": lambda draw, q, k, v, lengths: lengths.fill(k.shape[2]),
    "attention_fp8": lambda draw, q, k, v, scales: scales.fill(0.5),
    "attention_varlen": lambda draw, q, k, v, starts: _equal_parts(starts, len(q)),
    "attention_with_block_mask": _block_mask,
    "attention_within_documents": lambda draw, q, k, v, ids: np.copyto(ids, np.arange(q.shape[2]) * 8 // q.shape[2]),
    "cholesky": lambda draw, a: np.copyto(a, a @ a.mT + np.eye(a.shape[1], dtype=a.dtype)),
    "decoder_layer": lambda draw, x, norm, w_q, keys, values, w_out, _, *mlp: _shrink(w_q, w_out, *mlp),
    "gated_delta_net": _delta_rule,
    "grouped_linear": lambda draw, x, w, starts: _equal_parts(starts, len(x)),
    "matmul_w4a16": _quantised,
    "mlp": lambda draw, x, norm, *weights: _shrink(*weights),
    **dict.fromkeys(("selective_scan", "mamba2_ssd"), _state_space),
    "sparse_matvec": _sparse_matrix,
}
