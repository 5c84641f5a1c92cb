"""Settings for the whole test suite."""

import gc
import os
import zlib
from collections import defaultdict

import pytest
from gpu import alone
from hypothesis import HealthCheck, settings

# Each worker has one core, and idle library threads would spin on the other's. Compiling makes many small objects.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Many tests start Python, which would compile all that it imports.
gc.set_threshold(100_000, 50, 50)

# Seeded, so that a failure repeats. `HYPOTHESIS_PROFILE=thorough pytest` searches further, and at random.
_untimed = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow]}
settings.register_profile("quick", max_examples=25, derandomize=True, database=None, **_untimed)
settings.register_profile("thorough", max_examples=1000, derandomize=False, **_untimed)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test marked `sampled(n)`, the default run takes the n cases whose names hash lowest."""
    sweeps = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled") and not any(map(item.get_closest_marker, ("thorough", "gpu"))):
            sweeps[item.function, *item.get_closest_marker("sampled").args].append(item)
    for (_, count), cases in sweeps.items():
        for item in sorted(cases, key=lambda case: zlib.crc32(case.name.encode()))[count:]:
            item.add_marker(pytest.mark.thorough)


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection walks all of torch and the tests.


def pytest_runtest_protocol(item):
    return alone.run(item) if alone.is_needed(item) else None


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """Tests neither see nor fill the user's cache, and choose their own back ends."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TKDSL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        patch.setenv("TKDSL_VERIFY_PASSES", "1")
        patch.delenv("TKDSL_BACKEND", raising=False)
        yield
