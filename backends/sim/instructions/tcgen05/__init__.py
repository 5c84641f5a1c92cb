"""Blackwell's tensor-core instructions, which keep their results in tensor memory."""

from . import allocation, copy, mma, ordering  # noqa: F401
from .load_store import guard_loaded_registers

__all__ = ["guard_loaded_registers"]
