"""Checks kernels on drawn examples, and exports the Hypothesis strategies that draw them."""

from tkdsl.testing import strategies
from tkdsl.testing.checking import check
from tkdsl.testing.failures import CheckFailure, Summary
from tkdsl.testing.strategies import arguments, arrays, indices, offsets, sizes

__all__ = ["CheckFailure", "Summary", "arguments", "arrays", "check", "indices", "offsets", "sizes", "strategies"]
