"""Finds the main loops in SASS, and counts what they hold."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Loop:
    instructions: list[str]

    def count(self, opcode):
        return sum(bool(re.match(rf"(@!?U?P\w+\s+)?({opcode})\b", line)) for line in self.instructions)

    @property
    def megaflops(self):
        shapes = (re.search(r"GMMA\.(\d+)x(\d+)x(\d+)", line) for line in self.instructions)
        return sum(2 * int(shape[1]) * int(shape[2]) * int(shape[3]) for shape in shapes if shape) / 1e6

    @property
    def per_megaflop(self):
        return len(self.instructions) / self.megaflops

    @property
    def hidden_exponentials(self):
        """The share of them that come between two waits for MMAs, and so while one is in flight."""
        waits = [i for i, line in enumerate(self.instructions) if "WARPGROUP.DEPBAR" in line]
        exponentials = [i for i, line in enumerate(self.instructions) if "MUFU.EX2" in line]
        return sum(waits[0] < i < waits[-1] for i in exponentials) / len(exponentials)


def _subtracts_large_anchors(skipped):
    """Whether these are the exact form of a softmax's exponents, which runs only for scores past 64."""
    text = " ".join(skipped)
    return "FADD" in text and "FMUL" in text and not re.search("GMMA|MUFU.EX2|BRA|FMNMX", text)


def _scales_twice(skipped):
    """Whether these apply one of two block scales by itself, which runs only if their product is out of range."""
    return any("FMUL" in line for line in skipped) and all(re.match(r"@!?P\d FMUL|FSEL", line) for line in skipped)


def _scales_by_a_scalar(skipped):
    """Whether these multiply scores by a run-time scale, which they do only if it is negative or extreme."""
    factors = [set(re.findall(r"R\d+", line)[1:]) if line.startswith("FMUL") else set() for line in skipped]
    return len(factors) > 1 and bool(set.intersection(*factors))


def _rescales(skipped):
    """Whether these rescale an accumulator. With slack in the anchor, a warp seldom does so after its first tile."""
    text = " ".join(skipped)
    return text.count("FMUL") >= 16 and not re.search("GMMA|MUFU|FADD|F2FP|SYNCS", text)


def _parsed(sass):
    """The instructions, the position of each label, and each jump as the position after it and its label."""
    instructions, labels, jumps = [], {}, []
    for line in sass.splitlines():
        if label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = len(instructions)
        elif instruction := re.match(r"\s*/\*[0-9a-f]{4,}\*/\s*(.*?)\s*;", line):
            instructions.append(instruction[1])
            if target := re.search(r"BRA.*`\((\.L_\w+)\)", line):
                jumps.append((len(instructions), target[1]))
    return instructions, labels, jumps


def whole(sass):
    return Loop(_parsed(sass)[0])


def streaming_loop(sass, opcode="LDG.E.128"):
    """Of the innermost loops with most of these instructions, the shortest: ragged tiles get a loop of their own."""
    instructions, labels, jumps = _parsed(sass)
    spans = [range(labels[label], after) for after, label in jumps if labels[label] < after]
    inner = (span for span in spans if not any(s != span and s[0] in span and s[-1] in span for s in spans))
    loops = (Loop(instructions[span.start : span.stop]) for span in inner)
    return max(loops, key=lambda loop: (loop.count(opcode), -len(loop.instructions)))


def fma_iteration(sass, inner_trips):
    """One iteration over tiles of a matmul without tensor cores. A loop of FMAs within it counts `inner_trips` times.

    Any other loop within it copies a ragged tile, and is left out with the branch that leads to it.
    """
    instructions, labels, jumps = _parsed(sass)
    spans = [range(labels[label], after) for after, label in jumps if labels[label] < after]
    multiplying = [span for span in spans if any("FFMA" in instructions[i] for i in span)]
    outer = min((span for span in multiplying if any("LDG" in instructions[i] for i in span)), key=len)
    inner = [span for span in spans if span != outer and span[0] in outer and span[-1] in outer]
    skips = [range(after, labels[label]) for after, label in jumps if after in outer and labels[label] in outer]
    ragged = [min((x for x in skips if span[0] in x), key=len) for span in inner if span not in multiplying]
    times = {i: inner_trips for span in inner for i in span} | {i: 0 for skip in ragged for i in skip}
    return Loop([instructions[i] for i in outer for _ in range(times.get(i, 1))])


def gathering_loop(sass):
    """The innermost loop that copies rows by `cp.async`, less its branch for rows that end inside a vector."""
    instructions, labels, jumps = _parsed(sass)
    spans = [range(labels[label], after) for after, label in jumps if labels[label] < after]
    loop = min((span for span in spans if any("LDGSTS.E" in instructions[i] for i in span)), key=len)
    skips = (range(after, labels[label]) for after, label in jumps if after in loop and labels[label] in loop)
    copies = {skip: [instructions[i] for i in skip if "LDGSTS.E" in instructions[i]] for skip in skips}
    rare = {i for skip, found in copies.items() if found and all("ZFILL" in line for line in found) for i in skip}
    return Loop([instructions[i] for i in loop if i not in rare])


def summing_loop(sass, opcode):
    """Of the loops that store no result, the one with most of these instructions, less the branch for negative scales.

    That branch is the only one to hold a loop that is not a retried wait.
    """
    instructions, labels, jumps = _parsed(sass)
    spans = [range(labels[label], after) for after, label in jumps if labels[label] < after]
    spans = [span for span in spans if not re.search("EXIT|STG", " ".join(instructions[span.start : span.stop]))]
    skips = [range(after, labels[label]) for after, label in jumps]
    rolled = [span for span in spans if not re.search("SYNCS|BAR", " ".join(instructions[span.start : span.stop]))]

    def ordinary(loop):
        inner = (span for span in rolled if span != loop and span[0] in loop)
        rare = {i for span in inner for i in min((x for x in skips if span[0] in x), key=len, default=span)}
        return Loop([instructions[i] for i in loop if i not in rare])

    return max(map(ordinary, spans), key=lambda loop: (loop.count(opcode), -len(loop.instructions)))


def _ordinary_loops(sass, has_slack=False):
    """Each loop by its span, without its rare branches. A retried wait only looks like a loop, and holds the exit."""
    instructions, labels, jumps = _parsed(sass)
    spans = [range(labels[label], after) for after, label in jumps if labels[label] < after]
    skips = (range(after, labels[label]) for after, label in jumps)
    tests = _subtracts_large_anchors, _scales_twice, _scales_by_a_scalar, *([_rescales] if has_slack else [])
    rare = {i for skip in skips if any(test(instructions[skip.start : skip.stop]) for test in tests) for i in skip}
    loops = {span: Loop([instructions[i] for i in span if i not in rare]) for span in spans}
    return {span: loop for span, loop in loops.items() if "EXIT" not in "".join(loop.instructions)}


def role_loop(sass, opcode, without="EXIT", has_slack=False):
    """The shortest loop that waits on an mbarrier, and has one kind of instruction but not another."""
    loops = (loop for loop in _ordinary_loops(sass, has_slack).values() if loop.count("SYNCS.PHASECHK"))
    return min((x for x in loops if x.count(opcode) and not x.count(without)), key=lambda x: len(x.instructions))


def mma_loops(sass, has_slack=False):
    """The innermost loops that hold a wgmma."""
    loops = {span: loop for span, loop in _ordinary_loops(sass, has_slack).items() if loop.megaflops}
    return [
        loop for span, loop in loops.items() if not any(s != span and s[0] in span and s[-1] in span for s in loops)
    ]


def steady_state(sass, has_slack=False):
    """Masked tiles get a loop of their own, with the same MMAs; the shorter loop is the one that runs the rest."""
    return max(mma_loops(sass, has_slack), key=lambda loop: (loop.megaflops, -len(loop.instructions)))
