import pytest
from support import require


@pytest.fixture(autouse=True)
def nvrtc():
    require("cupy")
