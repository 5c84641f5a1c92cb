"""Runs plain functions as kernels on the interpreter, which gives the language its meaning."""

import numpy as np
import pytest

import tkdsl as tk


def run(function, *args, **constants):
    return tk.kernel(function).on("interpreter")(*args, **constants)


def assert_same(got, want):
    """Equal in value, shape and dtype."""
    np.testing.assert_array_equal(got, want, strict=True)


def agrees_with_python(function, *args, **constants):
    """For a function that NumPy can run as it stands."""
    np.testing.assert_allclose(run(function, *args, **constants), function(*args, **constants), rtol=1e-6)


def refusal(function, *args, error=tk.CompileError, **constants):
    with pytest.raises(error) as caught:
        run(function, *args, **constants)
    return caught.value


def underlined(error):
    place = error.location.innermost
    return place.text[place.column : place.end_column]


def counting(*shape, dtype=np.float32):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
