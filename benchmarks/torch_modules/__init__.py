"""Ordinary modules, for the tests and the benchmark of the `torch.compile` back end.

`MODULES[name](n)` gives a module and its inputs. Sizes grow with `n`: the tests use 1, and the benchmark 10.
Every fifth module, counted through the kinds in turn, is in `HELD_OUT` instead. Nothing is tuned or profiled on those,
so that they show what to expect of a model that the compiler has not met.
"""

from . import convolutions, matmuls, networks, single_ops, transformers
from .parts import Lambda, heads
from .transformers import attention

__all__ = ["HELD_OUT", "KINDS", "MODULES", "Lambda", "attention", "heads"]

KINDS = {
    "matmuls": matmuls.MODULES,
    "single ops": single_ops.MODULES,
    "convolutions": convolutions.MODULES,
    "networks": networks.MODULES,
    "transformers": transformers.MODULES,
}
_ALL = [entry for modules in KINDS.values() for entry in modules.items()]
HELD_OUT = dict(_ALL[4::5])
MODULES = {name: make for name, make in _ALL if name not in HELD_OUT}
