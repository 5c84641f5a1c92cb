"""Finds the loops of products in SASS, and counts what they hold."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Loop:
    instructions: list[str]

    @property
    def megaflops(self):
        shapes = (re.search(r"GMMA\.(\d+)x(\d+)x(\d+)", line) for line in self.instructions)
        return sum(2 * int(shape[1]) * int(shape[2]) * int(shape[3]) for shape in shapes if shape) / 1e6

    @property
    def per_megaflop(self):
        return len(self.instructions) / self.megaflops

    @property
    def hidden_exponentials(self):
        """The share of them that come between two waits for products, and so while one is in flight."""
        waits = [i for i, line in enumerate(self.instructions) if "WARPGROUP.DEPBAR" in line]
        exponentials = [i for i, line in enumerate(self.instructions) if "MUFU.EX2" in line]
        return sum(waits[0] < i < waits[-1] for i in exponentials) / len(exponentials)


def product_loops(sass):
    """The innermost loops that hold a wgmma. A retried wait, which lies past the exit, only looks like a loop."""
    instructions, labels, spans = [], {}, []
    for line in sass.splitlines():
        if label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = len(instructions)
        elif instruction := re.match(r"\s*/\*[0-9a-f]{4,}\*/\s*(.*?)\s*;", line):
            instructions.append(instruction[1])
            if (target := re.search(r"BRA.*`\((\.L_\w+)\)", line)) and target[1] in labels:
                spans.append(range(labels[target[1]], len(instructions)))
    loops = {span: Loop(instructions[span.start : span.stop]) for span in spans}
    loops = {span: loop for span, loop in loops.items() if loop.megaflops and "EXIT" not in "".join(loop.instructions)}
    return [
        loop for span, loop in loops.items() if not any(s != span and s[0] in span and s[-1] in span for s in loops)
    ]


def steady_state(sass):
    """Masked tiles get a loop of their own, with the same products; the shorter loop is the one that runs the rest."""
    return max(product_loops(sass), key=lambda loop: (loop.megaflops, -len(loop.instructions)))
