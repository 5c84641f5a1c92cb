import pytest
from support import require

jax = require("jax")


def pytest_collection_finish():
    """This raises if a test module has made an array on import, which starts JAX's threads in workers that fork."""
    jax.config.update("jax_num_cpu_devices", 2)


@pytest.fixture
def interpreted(monkeypatch):
    """For tests of the transformations, which need not compile each derived program."""
    monkeypatch.setenv("TKDSL_BACKEND", "interpreter")
