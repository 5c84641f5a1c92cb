"""The random programs of `tests/random` that have loops, in float64 and without updates in place."""

import re
import warnings
from dataclasses import replace

import numpy as np
from fusion.tools import TINY_CHIP, kernel_from
from gradients.derived import assert_matches_differences, is_float

import tkdsl as tk
from tests.random.generator import Program

# With next to no cache, even short loops get checkpoints.
CHIPS = None, replace(TINY_CHIP, cache_bytes=64)


def in_float64(seed):
    """Returns a program's source and arguments, or None if it has no loop or no gradient to check."""
    case, numbers = Program(seed).case(), np.random.default_rng(seed)
    source = re.sub(r"tk\.(b?float(16|32)|float8_e4m3fn|float8_e5m2)\b", "tk.float64", case.source)
    source = (
        re.sub(r", precision=['\"]\w+['\"]", "", source)
        .replace("atomic_max", "atomic_add")
        .replace("atomic_min", "atomic_add")
    )
    if not re.search(r"\b(for|while|if)\b", source) or "bitcast" in source:
        return None
    arguments = [spec.make(name) for name, spec in case.inputs.items()]
    # Whole numbers would sit on the steps of `%`, `floor` and comparisons.
    arguments = [
        np.asarray(x.astype(float) + numbers.uniform(0.1, 0.4, x.shape)) if is_float(x) else x for x in arguments
    ]
    heading, *lines = source.splitlines()
    returned = lines.pop().strip()[len("return (") : -1] if lines[-1].startswith("    return") else ""
    written = [name for name in case.inputs if name.startswith("out")]
    copies = [f"    given, {name} = {name}, tk.empty_like({name}); {name}[...] = given" for name in written]
    ending = f"    return ({returned}{''.join(f'{name}, ' for name in written)})"
    return ("\n".join([heading, *copies, *lines, ending, ""]), arguments) if any(map(is_float, arguments)) else None


def check(seed, **options):
    """Returns whether there was a gradient to check."""
    if not (found := in_float64(seed)):
        return False
    source, arguments = found
    program = kernel_from(source)
    try:
        results = program.on("interpreter")(*arguments)
    except tk.Error:  # The new numbers may make an index that is out of range, for example.
        return False
    if not any(map(is_float, results or ())) or not all(np.isfinite(x).all() for x in results):
        return False
    print(source)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tk.PerformanceWarning)
        assert_matches_differences(program, arguments, chip=CHIPS[seed % 2], **options)
    return True
