"""The properties that a planner without cliffs has. Each compares one program's time with a bound on it."""

from random import Random
from typing import NamedTuple

from benchmarks.cliff_hunter.pricing import Price

CHEAP_OPS = ("{}.mean()", "{}.sum()", "{}.max()", "{} * 2 + 1", "tk.softplus({}).mean()", "abs({})")
CHEAP_OPS_ON_AXES = ("{}.sum(0)", "{}.mean(-1)", "{}.max(-1)")
TOLERANCE = 1.15
GROWTH = 10


class Finding(NamedTuple):
    property: str
    ratio: float  # of the time to its bound
    account: str


def exceeds(seconds, bound, price):
    return seconds > TOLERANCE * bound + price.noise


def _shown(program, price):
    return f"{program}# {price.seconds * 1e6:,.1f} us; {price.detail}"


def unfused(program, base, price, random):
    """No plan is slower than one kernel for each op."""
    if not all(exceeds(base.seconds, least, price) for least in price.unfused_bounds(program)):
        return None
    other = price(program, fuses=False)
    return base.seconds, other.seconds, f"# one kernel for each op: {other.seconds * 1e6:,.1f} us; {other.detail}"


def appended(program, base, price, random):
    """Appending a cheap op adds only that op's cost. A gradient's work would change, so it is left out."""
    if program.gradient:
        return None
    longer, alone = program.followed_by(random.choice(CHEAP_OPS + (CHEAP_OPS_ON_AXES if program.result else ())))
    both = price(longer)
    own = price(alone) if exceeds(both.seconds, base.seconds, price) else Price(0)
    return (
        both.seconds,
        base.seconds + own.seconds,
        f"{_shown(longer, both)}\n# the op alone: {own.seconds * 1e6:,.1f} us",
    )


def respelt(program, base, price, random):
    """Equivalent spellings take the same time."""
    other = next((x for x in (program.respelt(random) for _ in range(8)) if x.source != program.source), None)
    if other is None:
        return None
    cost = price(other)
    return max(base.seconds, cost.seconds), min(base.seconds, cost.seconds), _shown(other, cost)


def grown(program, base, price, random):
    """Ten times the size costs no more than the math does: as much more as the kind of work that grows most."""
    used = sorted({axis.name for parameter in program.parameters.values() for axis in parameter.axes})
    larger = program.grown(random.choice(used), GROWTH)
    cost, before, after = price(larger), price.floor(program), price.floor(larger)
    growth = max(after.times[unit] / seconds for unit, seconds in before.times.items() if seconds)
    bound = (base.seconds + base.saved_by_cache) * growth  # The larger call may outgrow the cache.
    return cost.seconds, bound, f"{_shown(larger, cost)}\n# its math grows {growth:.1f} times"


def floored(program, base, price, random):
    """No prediction is below the floor."""
    least = price.floor(program).seconds if price.is_above_floor else 0
    return least, base.seconds, f"# its floor: {least * 1e6:,.1f} us"


PROPERTIES = {check.__name__: check for check in (unfused, appended, respelt, grown, floored)}


def hunt(program, seed, price, names=tuple(PROPERTIES)):
    base = price(program)
    for name in names:
        if compared := PROPERTIES[name](program, base, price, Random(f"{seed} {name}")):
            seconds, bound, account = compared
            if exceeds(seconds, bound, price):
                yield Finding(name, seconds / bound, f"{_shown(program, base)}\n{account}")
