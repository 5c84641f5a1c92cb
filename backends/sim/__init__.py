"""A PTX simulator that runs kernels on host arrays, and checks them for races, stray accesses and deadlocks.

It shares no code with the compiler, so that their mistakes cannot cancel. See docs/simulator.md.
"""

from .counts import Line, Record
from .launcher import launch
from .recording import recording
from .tensor_map import TensorMap

__all__ = ["Line", "Record", "TensorMap", "launch", "recording"]
