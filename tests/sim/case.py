"""A launch of another compiler's PTX, and what NumPy says it must give."""

import re
from dataclasses import dataclass, replace

import numpy as np

from tkdsl.backends import sim


@dataclass
class Case:
    ptx: str
    entry: str
    grid: tuple
    block: int
    shared: int  # dynamic shared bytes
    args: list
    out: np.ndarray  # written by the kernel; starts poisoned
    expected: np.ndarray
    atol: float
    cluster: int = 1

    def check(self, strict_tcgen05=False):
        sizes = self.grid, (self.block,), self.args, self.shared, (self.cluster,)
        record = sim.launch(self.ptx, self.entry, *sizes, strict_tcgen05=strict_tcgen05)
        np.testing.assert_allclose(self.out.astype(np.float64), self.expected, atol=self.atol, rtol=0)
        return record

    def without(self, opcode):
        """A deleted wait takes with it the branch that retries it."""
        retry = r"\s*@!?\S+\s+bra[^;]*;(\s*bra\s+LAB_WAIT;)?" if opcode == "mbarrier.try_wait" else ""
        ptx, count = re.subn(rf"(@!?%\w+\s+)?\b{re.escape(opcode)}[^;]*;{retry}", "", self.ptx)
        assert count
        return replace(self, ptx=ptx)
