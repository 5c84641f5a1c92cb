"""A PTX simulator that runs kernels on host arrays, and checks them for races, stray accesses and deadlocks.

It shares no code with the compiler, so that their mistakes cannot cancel. See docs/simulator.md. `launcher` checks the
`arguments` and `limits`, `ptx/` decodes the kernel into `instructions/`, and `execution/` runs them on `memory/`,
watched by `race_detection/` and `counters/`. `floats` does the rounding, and `recording` collects launches.
"""

from .arguments import Struct
from .counters.counts import Line, Record
from .launcher import launch
from .memory.tensor_map import TensorMap
from .race_detection.earlier_launches import Stream
from .recording import recording

__all__ = ["Line", "Record", "Stream", "Struct", "TensorMap", "launch", "recording"]
