import pytest
from support import require

torch = require("torch")


@pytest.fixture(autouse=True)
def fresh_torch(monkeypatch):
    """On one thread, because idle ones spin."""
    threads = torch.get_num_threads()
    monkeypatch.setenv("TKDSL_NUM_THREADS", "1")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.compiler.reset()
    yield
    torch.set_num_threads(threads)
