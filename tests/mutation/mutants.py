"""Take one piece of synchronisation, or one mask, out of some PTX. Nothing here knows the shape of a kernel.

A piece is all the instructions that one operation of one line of the .cu became, so a mutant is what deleting that
operation from the source would give, without a compile.
"""

import re
from collections import defaultdict
from typing import NamedTuple

from tkdsl.backends.sim.ptx.sources import SourceMap

STATEMENT = re.compile(r"(?:@!?[%\w]+\s+)?(?<![\w.%$])([a-z]\w*\.[\w.:]+)([^;\n]*);")
SYNCHRONISING = re.compile(
    r"bar\.|barrier\.|fence\.|mbarrier\.(arrive|try_wait|expect_tx)|wgmma\.fence|.*\.(commit_group|wait_group|wait_all)"
    r"|tcgen05\.(fence|commit|wait)"
)
WEAKENINGS = [
    (r"^atom\.acq_rel", "atom.acquire"),
    (r"^atom\.acq_rel", "atom.release"),
    (r"^(ld|st)\.relaxed\.gpu", r"\1"),
    (r"(?<!mbarrier_init)\.(relaxed|acq_rel|acquire|release)\.(gpu|cluster)", r".\1.cta"),
    (r"^atom\.global", "atom.cta.global"),
    (r"^barrier\.cluster\.arrive$", "barrier.cluster.arrive.relaxed"),
]
REGISTER = re.compile(r"%[a-z]+[\w.]*")


class Mutant(NamedTuple):
    change: str  # "without", "one group laxer", "always true", "always false", or "as" another opcode
    opcode: str
    source_line: int
    ptx_line: int
    ptx: str

    def __str__(self):
        return f"{self.opcode} {self.change} (.cu line {self.source_line}, PTX line {self.ptx_line})"


def synchronisation_mutants(ptx):
    for matches in _pieces(ptx, lambda match: SYNCHRONISING.match(match[1])):
        if "try_wait" in matches[0][1]:
            yield _mutant(ptx, "without", matches, lambda match: _constant(match, True))
        else:
            yield _mutant(ptx, "without", matches, lambda match: "")
        if "wait_group" in matches[0][1] and int(matches[0][2]):
            yield _mutant(ptx, "one group laxer", matches, lambda match: f"{match[1]} {int(match[2]) + 1};")


def weakened_mutants(ptx):
    """Each strong access with half of its ordering, or none, or too narrow a scope."""
    for pattern, weaker in WEAKENINGS:
        for matches in _pieces(ptx, lambda match, pattern=pattern: re.search(pattern, match[1])):
            opcode = re.sub(pattern, weaker, matches[0][1])
            yield _mutant(ptx, f"as {opcode}", matches, lambda match, new=opcode: match[0].replace(match[1], new))


def mask_mutants(ptx):
    """A mask compares integers that depend on both the thread and the problem. One of its two constants deletes it."""
    by_thread, by_problem = _depending_on(ptx, "%tid"), _depending_on(ptx, "%ctaid|_param_")

    def is_mask(match):
        operands = set(REGISTER.findall(match[2])[1:])
        return re.fullmatch(r"setp\.\w+\.[su]\d+", match[1]) and operands & by_thread and operands & by_problem

    for matches in _pieces(ptx, is_mask):
        yield _mutant(ptx, "always true", matches, lambda match: _constant(match, True))
        yield _mutant(ptx, "always false", matches, lambda match: _constant(match, False))


def _depending_on(ptx, origin):
    """The registers that arithmetic derives from some origin. Shuffles and loads of data start afresh."""
    readers, found = defaultdict(list), []
    for opcode, operands in STATEMENT.findall(ptx):
        target, _, sources = operands.partition(",")
        if not re.match(r"shfl|ld\.(?!param)|st\.|mbarrier|cp\.|w?g?mma|ldmatrix|tcgen05", opcode):
            found += REGISTER.findall(target) * bool(re.search(origin, sources))
            for register in REGISTER.findall(sources):
                readers[register] += REGISTER.findall(target)
    for register in found:
        found += readers.pop(register, [])
    return set(found)


def _pieces(ptx, is_wanted):
    pieces, sources = defaultdict(list), SourceMap(ptx.split("\n"))
    for match in filter(is_wanted, STATEMENT.finditer(ptx)):
        innermost = ptx[ptx.rfind(".loc", 0, match.start()) :].split(maxsplit=4)[1:4]
        pieces[sources.find(_line(ptx, match)), *innermost, match[1]].append(match)
    return pieces.values()


def _line(ptx, match):
    return ptx.count("\n", 0, match.start()) + 1


def _constant(match, value):
    return f"setp.{'eq' if value else 'ne'}.u32 {match[2].split(',')[0]}, 0, 0;"


def _mutant(ptx, change, matches, replace):
    text = ptx
    for match in reversed(matches):
        text = text[: match.start()] + replace(match) + text[match.end() :]
    line = _line(ptx, matches[0])
    return Mutant(change, matches[0][1], SourceMap(ptx.split("\n")).find(line).line, line, text)
