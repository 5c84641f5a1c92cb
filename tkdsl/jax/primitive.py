"""A kernel's call as a JAX primitive: its shapes, its batching rule, and its lowering to a custom call."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from tkdsl.backends.cuda.launch import driver
from tkdsl.backends.interface import View, row_major
from tkdsl.errors import ArgumentError, BackendError
from tkdsl.frontend.constants import freeze
from tkdsl.ir.sizes import evaluate
from tkdsl.jax import handler
from tkdsl.jax.launches import prepare_launch
from tkdsl.runtime.arguments import Given, describe
from tkdsl.runtime.backward_rules import Rule, batched_rule
from tkdsl.runtime.batched import batched, result_axes
from tkdsl.runtime.dispatch import Dispatcher, Found
from tkdsl.runtime.interop.elements import supported_dtype

ALIGNED = 1 << 12  # stands for the address of any of XLA's buffers

kernel_p = Primitive("tkdsl")
kernel_p.multiple_results = True


def describe_value(item: Any, name: str, device: int | None = None) -> Given:
    """An array may be abstract. XLA is asked for all of them in row-major order."""
    if isinstance(item, np.generic) or not hasattr(item, "shape"):
        return describe(item, name)
    if not all(isinstance(size, int) for size in item.shape):
        hint = "trace the function for each shape that it is to take"
        raise ArgumentError(f"`{name}` has the symbolic shape {item.shape}, and a kernel needs numbers", hint=hint)
    dtype = supported_dtype(str(item.dtype), name)
    return View(None, ALIGNED, dtype, item.shape, row_major(item.shape), device)


@dataclass(frozen=True)
class Call:
    """What a jaxpr holds of a call, beside its operands.

    `fixed` has None for each argument that is an operand. The others are numbers, or the shapes of arrays that the
    program does not read.
    """

    program: Dispatcher
    fixed: Sequence[Any] = field(compare=False)
    bits: Hashable  # of `fixed`, since 0.0 equals -0.0, and 1 equals 1.0
    rule: Rule | None = field(compare=False)

    @staticmethod
    def make(program: Dispatcher, args: Sequence[Any], rule: Rule | None = None) -> list[Any]:
        """Binds the primitive, and returns its results."""
        fixed = [None if isinstance(item, jax.Array) else item for item in args]
        operands = _varying_alike([item for item in args if isinstance(item, jax.Array)])
        return list(kernel_p.bind(*operands, call=Call(program, fixed, freeze(fixed), rule)))

    def __repr__(self) -> str:
        return self.program.__name__

    @property
    def places(self) -> list[int]:
        """The position of each operand among the arguments."""
        return [i for i, item in enumerate(self.fixed) if item is None]

    def arguments(self, operands: Sequence[Any]) -> list[Any]:
        remaining = iter(operands)
        return [next(remaining) if item is None else item for item in self.fixed]

    def described(self, operands: Sequence[Any], device: int | None = None) -> list[Given]:
        return [describe_value(*pair, device) for pair in zip(self.arguments(operands), self.program._names)]

    def preview(self, operands: Sequence[Any]) -> Found:
        return self.program._preview(self.described(operands), {})


def as_arrays(operands: Sequence[Any]) -> list[Any]:
    """JAX may give a rule a Python number or a NumPy array for an operand."""
    return [item if isinstance(item, jax.Array) else jax.numpy.asarray(item) for item in operands]


def _varying_alike(operands: Sequence[Any]) -> list[Any]:
    """Inside `shard_map`, the transpose of this cast sums the gradient of an array that the devices share."""
    varying = [jax.typeof(item).manual_axis_type.varying for item in operands]
    missing = [tuple(frozenset().union(*varying) - own) for own in varying]
    return [jax.lax.pcast(item, axes, to="varying") if axes else item for item, axes in zip(operands, missing)]


@kernel_p.def_abstract_eval
def _result_types(*operands: Any, call: Call) -> list[Any]:
    variant, sizes = call.preview(operands)
    values, like = variant.with_computed_scalars(sizes), operands[0] if operands else jax.typeof(0)
    whole = like.sharding.update(spec=jax.sharding.PartitionSpec())
    return [
        like.update(tuple(evaluate(size, values) for size in x.shape), x.dtype.dtype, False, sharding=whole)
        for x in variant.function.body.yielded
    ]


@functools.partial(jax.jit, static_argnames="call")
def _compiled(*operands: Any, call: Call) -> Any:
    return kernel_p.bind(*operands, call=call)


@kernel_p.def_impl
def _run(*operands: Any, call: Call) -> Any:
    with jax.disable_jit(False):
        return _compiled(*operands, call=call)


def _batch(operands: Sequence[Any], along: Sequence[int | None], *, call: Call) -> tuple[Any, Any]:
    by_place = dict(zip(call.places, along))
    axes = [by_place.get(i) for i in range(len(call.fixed))]
    rule = call.rule and batched_rule(call.rule, axes, jax.vmap, jax.numpy.moveaxis)
    mapped = Call(batched(call.program, axes), call.fixed, call.bits, rule)
    return kernel_p.bind(*operands, call=mapped), result_axes(mapped.preview(list(map(jax.typeof, operands)))[0])


def _lower(context: Any, *operands: Any, call: Call, on_device: bool) -> Sequence[Any]:
    """Each temporary is one more result, so that XLA plans its memory with the rest."""
    _refuse_sharding(context.module_context.axis_context, call)
    given = call.described(context.avals_in, driver.current_device() if on_device else None)
    launch = prepare_launch(call.program, given, call.places, on_device)
    temporaries = [jax.core.ShapedArray((nbytes,), np.uint8) for nbytes in launch.temporaries]
    widened = context.replace(avals_out=[*context.avals_out, *temporaries])
    key = np.int64(handler.register(launch))
    results = jax.ffi.ffi_lowering(handler.TARGET)(widened, *operands, key=key, name=call.program.__name__)
    return list(results)[: len(context.avals_out)]


def _refuse_sharding(axes: Any, call: Call) -> None:
    """XLA cannot partition a kernel, so it would gather every array and repeat all the work on every device."""
    if isinstance(axes, mlir.SPMDAxisContext):
        is_sharded = any(count > 1 for name, count in axes.mesh.shape.items() if name not in axes.manual_axes)
    else:
        is_sharded = getattr(axes, "num_devices", 1) > 1
    if is_sharded:
        message = f"`{call.program.__name__}` runs on one device, but this computation is sharded across several"
        raise ArgumentError(message, hint="call it inside `jax.shard_map`, which gives it each device's own part")


def _refuse_platform(context: Any, *operands: Any, call: Call) -> Sequence[Any]:
    platforms = ", ".join(context.module_context.platforms)
    raise BackendError(f"`{call.program.__name__}` cannot run on {platforms}", hint="use the host or an NVIDIA GPU")


batching.primitive_batchers[kernel_p] = _batch
mlir.register_lowering(kernel_p, _refuse_platform)
mlir.register_lowering(kernel_p, functools.partial(_lower, on_device=False), platform="cpu")
mlir.register_lowering(kernel_p, functools.partial(_lower, on_device=True), platform="cuda")
