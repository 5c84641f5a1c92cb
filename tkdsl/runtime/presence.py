"""Which back ends this machine can run."""

from __future__ import annotations

from tkdsl.backends.cuda import nvrtc
from tkdsl.errors import BackendError
from tkdsl.runtime.backends import find_backend


def obstacle(backend: str) -> BackendError | None:
    """What keeps a back end from running here, with its remedy."""
    try:
        find_backend(backend)
        if backend in ("sim", "cuda"):
            nvrtc.version()
    except BackendError as error:
        return error
    except (ImportError, OSError) as fault:
        return BackendError(f"a package that it needs cannot be loaded: {fault}", hint="install tkdsl again")
    return None
