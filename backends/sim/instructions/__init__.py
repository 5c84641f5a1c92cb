"""The instruction set, a family to a module. Importing a module registers its spellings."""

from . import (  # noqa: F401
    async_copy,
    async_store,
    atomic,
    barrier,
    bits,
    bulk_copy,
    calls,
    compare,
    convert,
    floating,
    hints,
    integer,
    load_store,
    matrix,
    mbarrier,
    move,
    ordering,
    register_pool,
    warp,
)
from .control import guarded
from .convergence import meeting_point
from .tcgen05 import guard_loaded_registers
from .wgmma import guard_wgmma_registers

__all__ = ["guard_loaded_registers", "guard_wgmma_registers", "guarded", "meeting_point"]
