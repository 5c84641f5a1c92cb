"""A PTX simulator that runs kernels on host arrays, and checks them for races, stray accesses and deadlocks.

It shares no code with the compiler, so that their mistakes cannot cancel. See docs/simulator.md.
"""

from .launcher import launch
from .tensor_map import TensorMap

__all__ = ["TensorMap", "launch"]
