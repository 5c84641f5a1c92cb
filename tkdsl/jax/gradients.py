"""Differentiates a kernel's call.

JAX linearizes first and transposes afterwards, whereas tkdsl derives the transpose directly. So the tangent of a call
is a second primitive, which only stands for the linear map. Its transpose runs the backward pass. Forward mode runs the
map itself, by transposing the backward pass in its turn.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tkdsl.errors import CompileError
from tkdsl.jax.primitive import Call, as_arrays, kernel_p
from tkdsl.runtime.derived import Derivative, derivative_of

# From the arrays that were saved and the cotangent of each result of floats, to a gradient or None for each wanted one.
Backward = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]
Forward = tuple[list[Any], list[Any], Backward]  # with the results, and the arrays to save

linear_p = Primitive("tkdsl_linear")  # Its operands are the saved arrays, and then the tangents.
linear_p.multiple_results = True


@dataclass(eq=False, repr=False)
class _Linear:
    name: str
    backward: Backward
    saved: int  # how many of the operands
    tangents: list[Any]  # the types of the other operands
    results: list[Any]  # and of the results

    def __repr__(self) -> str:
        return self.name

    def transposed(self, saved: Sequence[Any], *cotangents: Any) -> list[Any]:
        """JAX's cotangent of a complex number is the conjugate of tkdsl's."""
        gradients = self.backward(as_arrays(saved), list(map(_conjugate, as_arrays(cotangents))))
        return [
            ad.zeros_like_aval(type) if x is None else _conjugate(x if x.dtype == type.dtype else x.astype(type.dtype))
            for x, type in zip(gradients, self.tangents)
        ]


def _conjugate(array: Any) -> Any:
    return jnp.conj(array) if jnp.iscomplexobj(array) else array


def _is_inexact(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def _tangent_type(array: Any) -> Any:
    return jax.typeof(array).to_tangent_aval()


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    operands = as_arrays(operands)
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero and _is_inexact(operands[i])]
    if not (moving and any(dtype.is_inexact for dtype in call.preview(operands)[0].result_dtypes)):
        results = kernel_p.bind(*operands, call=call)
        return results, [ad.Zero(_tangent_type(x)) for x in results]
    results, saved, linear = _linearized(call, operands, moving)
    moved = iter(linear_p.bind(*saved, *(tangents[i] for i in moving), linear=linear))
    return results, [next(moved) if _is_inexact(x) else ad.Zero(_tangent_type(x)) for x in results]


def _transpose_call(cotangents: Sequence[Any], *operands: Any, call: Call) -> list[Any]:
    """JAX has been promised that the call is linear in the unknown operands, so any point gives its transpose."""
    unknown = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    point = as_arrays([_ones(x.aval) if i in unknown else x for i, x in enumerate(operands)])
    results, saved, linear = _linearized(call, point, unknown)
    given = [ad.instantiate_zeros(x) for x, result in zip(cotangents, results) if _is_inexact(result)]
    gradients = dict(zip(unknown, linear.transposed(saved, *given)))
    return [gradients.get(i) for i in range(len(operands))]


def _ones(type: Any) -> Any:
    """Not zeros, which a backward pass may treat as unused."""
    with jax.enable_x64():  # A forward pass may save float64 sums.
        return jnp.ones_like(ad.zeros_like_aval(type))


def _linearized(call: Call, operands: Sequence[Any], moving: Sequence[int]) -> tuple[list[Any], list[Any], _Linear]:
    """The results, the arrays to save, and the derivative by the operands that `moving` numbers."""
    results, saved, backward = _forward(call, operands, tuple(call.places[i] for i in moving))
    types = [_tangent_type(operands[i]) for i in moving], [_tangent_type(x) for x in results if _is_inexact(x)]
    return results, saved, _Linear(call.program.__name__, backward, len(saved), *types)


def _forward(call: Call, operands: Sequence[Any], wanted: tuple[int, ...]) -> Forward:
    if call.rule:
        return _supplied(call, operands, wanted)

    def variant() -> Any:
        return call.preview(operands)[0]

    found = derivative_of(call.program, variant(), wanted, jax.default_backend() != "cpu", variant)
    if isinstance(found, Derivative):
        return _derived(found, call.arguments(operands))

    def refuse(*_: Any) -> Any:  # Only now, since nothing may need this gradient.
        raise CompileError(found)

    return kernel_p.bind(*operands, call=call), [], refuse


def _derived(derivative: Derivative, args: Sequence[Any]) -> Forward:
    """Only the arrays that the backward pass reads are saved. Of the others it is given the shapes."""
    outputs = Call.make(derivative.forwards, args)
    items, results = [*args, *outputs], outputs[: derivative.results]
    dtypes = [x.dtype for x in results if _is_inexact(x)]
    kept = [i for i, item in enumerate(items) if isinstance(item, jax.Array) and i in derivative.reads]
    fixed = [jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, jax.Array) else x for x in items]

    def backward(saved: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Any]:
        assert [x.dtype for x in cotangents] == dtypes
        given = dict(zip(kept, saved))
        return Call.make(derivative.backwards, [*(given.get(i, x) for i, x in enumerate(fixed)), *cotangents])

    return results, [items[i] for i in kept], backward


def _supplied(call: Call, operands: Sequence[Any], wanted: tuple[int, ...]) -> Forward:
    results, count = kernel_p.bind(*operands, call=call), len(operands)

    def backward(saved: Sequence[Any], cotangents: Sequence[Any]) -> Sequence[Any]:
        assert call.rule
        outputs, remaining = saved[count:], iter(cotangents)
        grads = [next(remaining) if _is_inexact(x) else None for x in outputs]
        return list(map(call.rule(wanted, call.arguments(saved[:count]), outputs, grads).get, wanted))

    return results, [*operands, *results], backward


def _transpose(cotangents: Sequence[Any], *operands: Any, linear: _Linear) -> list[Any]:
    if all(type(x) is ad.Zero for x in cotangents):
        return [None] * len(operands)
    saved, tangents = operands[: linear.saved], operands[linear.saved :]
    gradients = linear.transposed(saved, *map(ad.instantiate_zeros, cotangents))
    return [None] * len(saved) + [x if ad.is_undefined_primal(t) else None for x, t in zip(gradients, tangents)]


def _apply(*operands: Any, linear: _Linear) -> Sequence[Any]:
    """The backward pass is linear, so any point gives its transpose."""
    ones = map(_ones, linear.results)
    _, transpose = jax.vjp(functools.partial(linear.transposed, operands[: linear.saved]), *ones)
    return list(transpose(list(operands[linear.saved :])))


def _apply_to_batch(operands: Sequence[Any], axes: Sequence[int | None], *, linear: _Linear) -> tuple[Any, Any]:
    return jax.vmap(functools.partial(_apply, linear=linear), tuple(axes))(*operands), [0] * len(linear.results)


def _apply_with_tangents(operands: Sequence[Any], tangents: Sequence[Any], *, linear: _Linear) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def apply(*moved: Any) -> Sequence[Any]:
        given = dict(zip(moving, moved))
        return _apply(*(given.get(i, x) for i, x in enumerate(operands)), linear=linear)

    return jax.jvp(apply, [operands[i] for i in moving], [tangents[i] for i in moving])


ad.primitive_jvps[kernel_p] = _jvp
ad.primitive_transposes[kernel_p] = _transpose_call
linear_p.def_abstract_eval(lambda *operands, linear: linear.results)
linear_p.def_impl(_apply)
ad.primitive_transposes[linear_p] = _transpose
ad.primitive_jvps[linear_p] = _apply_with_tangents
batching.primitive_batchers[linear_p] = _apply_to_batch
mlir.register_lowering(linear_p, mlir.lower_fun(_apply))
