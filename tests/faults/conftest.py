import pytest

import tkdsl as tk


@pytest.fixture(params=["interpreter", "cpu", "sim"])
def backend(request):
    """`sim` runs the code that `cuda` would launch; tests/gpu has what only hardware can show."""
    return request.param


@pytest.fixture
def run(backend):
    return lambda function, *args, **constants: tk.kernel(function).on(backend)(*args, **constants)
