import pytest
from support import require

jax = require("jax")
jax.config.update("jax_num_cpu_devices", 2)


@pytest.fixture
def interpreted(monkeypatch):
    """For tests of the transformations, which need not compile each derived program."""
    monkeypatch.setenv("TKDSL_BACKEND", "interpreter")
