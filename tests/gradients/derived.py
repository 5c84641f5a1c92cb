"""Runs the derived gradients of kernels, and checks them against differences."""

import functools
from dataclasses import replace

import numpy as np
from fusion.tools import as_tuple

import tkdsl as tk
from tkdsl.backends.interface import Call
from tkdsl.lowering.autodiff import differentiate
from tkdsl.runtime.arguments import Scalar, describe
from tkdsl.runtime.backends import chip_of, find_backend
from tkdsl.runtime.interop.arrays import allocate_like


def is_float(x):
    return isinstance(x, np.ndarray) and x.dtype.kind not in "biu"


class Derived:
    """The gradient by all the float arrays among `arguments`, on one back end."""

    def __init__(self, program, arguments, backend="interpreter", stage=None, chip=None, arch=None, **constants):
        self.backend, self.arguments = find_backend(backend, arch, None, stage), list(arguments)
        variant, given, _ = tk.kernel(program)._prepare(arguments, constants, self.backend)
        self.assumptions, self.sizes = variant.formals.assumptions, variant.formals.bind(given)
        wanted = [i for i, x in enumerate(arguments) if is_float(x)]
        self.gradient = differentiate(variant.function, wanted, None, self.assumptions, chip or chip_of(self.backend))
        self.built = {}

    def _run(self, function, arguments):
        given = [describe(x, "") for x in arguments]
        if function not in self.built:
            for parameter, item in zip(function.parameters, given, strict=True):
                if not isinstance(item, Scalar):
                    contiguous, aligned = self.backend.layout_facts(item)
                    parameter.type = replace(parameter.type, contiguous=contiguous, aligned=aligned)
            self.built[function] = self.backend.build(function, self.assumptions)
        items = [item.number if isinstance(item, Scalar) else item for item in given]
        return [
            view.numpy()
            for view in self.built[function](Call(items, self.sizes, functools.partial(allocate_like, None)))
        ]

    def forward(self):
        self.returned = self._run(self.gradient.forward, self.arguments)
        return self.returned[: len(self.returned) - self.gradient.saved]

    def backward(self, cotangents):
        return self._run(self.gradient.backward, [*self.arguments, *self.returned, *cotangents])


def cotangents_for(results):
    numbers = np.random.default_rng(1)
    return [np.asarray(numbers.standard_normal(x.shape)).astype(x.dtype) for x in results if is_float(x)]


def gradients(program, arguments, cotangents=None, **options):
    derived = Derived(program, arguments, **options)
    results = derived.forward()
    return derived.backward(cotangents_for(results) if cotangents is None else cotangents)


def assert_matches_differences(program, arguments, step=1e-6, **options):
    """Along one random direction for each float64 argument."""
    run, numbers = tk.kernel(program).on("interpreter"), np.random.default_rng(2)
    cotangents = cotangents_for(as_tuple(run(*arguments)))
    found = iter(gradients(program, arguments, cotangents, **options))

    def loss(i, moved):
        results = as_tuple(run(*arguments[:i], np.asarray(moved), *arguments[i + 1 :]))
        return sum((g * y).sum() for g, y in zip(cotangents, filter(is_float, results), strict=True))

    for i, x in ((i, x) for i, x in enumerate(arguments) if is_float(x)):
        gradient, direction = next(found), numbers.standard_normal(x.shape)
        assert (gradient.shape, gradient.dtype) == (x.shape, x.dtype)
        slope = (loss(i, x + step * direction) - loss(i, x - step * direction)) / (2 * step)
        scale = np.abs(gradient * direction).sum() + abs(loss(i, x)) * 1e-3 + 1e-2
        assert abs((gradient * direction).sum() - slope) <= 1e-5 * scale, f"argument {i}"
