"""The instruction set, a family to a module. Importing a module registers its spellings."""

from . import (  # noqa: F401
    async_copy,
    atomic,
    barrier,
    bits,
    bulk_copy,
    compare,
    convert,
    floating,
    integer,
    load_store,
    matrix,
    mbarrier,
    move,
    warp,
)
from .control import guarded, meeting_point
from .wgmma import guard_product_registers

__all__ = ["guard_product_registers", "guarded", "meeting_point"]
