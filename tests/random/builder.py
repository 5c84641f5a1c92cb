"""The state of a random program as it is written, and the operands that its statements draw.

Values are whole numbers, kept small enough for their dtype to hold them, so any order of arithmetic gives the same
bits. Those that are not carry a bound on their error, and never reach anything discontinuous.
"""

import math
from dataclasses import dataclass, replace
from random import Random

from tests.random.cases import Input

FLOATS = {"float32": 2**24, "float16": 2**11, "bfloat16": 2**8, "float64": 2**53}
FP8 = {"float8_e4m3fn": 16, "float8_e5m2": 8}
INTEGERS = {f"{u}int{bits}": 2 ** (bits - (not u)) - 1 for u in ("", "u") for bits in (32, 8, 16, 64)}
LIMITS = FLOATS | FP8 | INTEGERS | {"bool": 1}  # up to which every whole number is held
COMMON = ["float32"] * 6 + ["float16"] * 3 + ["int32"] * 2 + [*FLOATS, *INTEGERS]
PACKED = {f"{u}int{bits}": (bits, 2**bits) for u in ("", "u") for bits in range(2, 8)} | {"uint1": (1, 1)}
PACKED |= {"float4_e2m1fn": (4, 6), "float6_e2m3fn": (6, 8), "float6_e3m2fn": (6, 28)}
LAYOUTS = ["aligned"] * 6 + ["dense"] * 2 + ["transposed"] * 2 + ["offset", "stepped", "reversed"]
LARGEST = 4500  # elements in a value


@dataclass(frozen=True)
class Value:
    code: str
    shape: tuple  # of lengths, and of the names of tiles
    dtype: str
    bound: float  # on its magnitude
    error: float = 0

    def __format__(self, spec):
        return self.code


@dataclass(frozen=True)
class Tile:
    extent: int
    size: int | None  # if it is pinned; otherwise no result may depend on it


@dataclass
class Line:
    depth: int
    text: str
    simpler: str | None = None  # a line that may take its place


class Builder:
    def __init__(self, seed):
        self.random = Random(seed)
        self.lengths = []  # the whole axes to draw from
        self.lines, self.inputs, self.errors = [], {}, {}
        self.values, self.used = [], set()  # those in scope, and the names that something reads
        self.tiles, self.counters = {}, {}  # the enclosing loops' variables; a counter has its number of values
        self.depth, self.names = 1, 0

    def choose(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def emit(self, text, simpler=None):
        self.lines.append(Line(self.depth, text, simpler))

    def define(self, value):
        name = self.name("v")
        stand_in = self.argument(value.dtype, value.shape, min(value.bound, 3), "aligned")
        self.emit(f"{name} = {value}", f"{name} = {stand_in}[{self.window(value.shape)}]")
        self.values.append(replace(value, code=name))
        return self.values[-1]

    def add_input(self, *spec, prefix="x"):
        self.inputs[name := self.name(prefix)] = Input(*spec)
        return name

    def argument(self, dtype, shape, bound, layout=None):
        low = 0 if dtype[0] == "u" or dtype == "bool" else -int(bound)
        layout = layout or self.choose(*LAYOUTS, "broadcast")
        return self.add_input(dtype, self.extents(shape), low, int(bound), layout)

    def extents(self, shape):
        return tuple(self.tiles[axis].extent if axis in self.tiles else axis for axis in shape)

    def longest(self, axis):
        """The most elements that a value may have along an axis."""
        return self.tiles[axis].size or self.tiles[axis].extent if axis in self.tiles else axis

    def is_small(self, shape):
        return len(shape) <= 4 and math.prod(map(self.longest, shape)) <= LARGEST

    def is_fixed(self, axis):
        return axis not in self.tiles or self.tiles[axis].size is not None

    def window(self, shape):
        return ", ".join(axis if axis in self.tiles else ":" for axis in shape) or "()"

    def size(self, axis):
        """A tile, a constant, or the size of an argument."""
        known = [
            f"{name}.shape[{spec.shape.index(axis)}]"
            for name, spec in self.inputs.items()
            if axis in (spec.shape or ()) and name in self.used
        ]
        return known[0] if known and self.chance(0.6) else str(axis)

    def sizes(self, shape):
        return "(" + "".join(f"{self.size(axis)}, " for axis in shape) + ")"

    def positions(self, axis):
        return f"{axis}.index" if axis in self.tiles else f"tk.arange({self.size(axis)})"

    def axis(self):
        return self.choose(*self.lengths, *self.tiles, *self.tiles)

    def shape(self, least_rank=0):
        """Mostly that of a recent value, so that statements feed one another."""
        recent = [value.shape for value in self.values[-3:] if len(value.shape) >= least_rank]
        if recent and self.chance(0.75):
            shape = self.choose(*recent, recent[-1])
            return tuple(self.random.sample(shape, len(shape))) if self.chance(0.15) else shape
        while not self.is_small(
            shape := tuple(self.axis() for _ in range(max(least_rank, self.choose(1, 1, 2, 2, 2, 2, 2, 3))))
        ):
            pass
        return shape

    def operand(self, shape, dtype=None, limit=math.inf, exact=True, full=True):
        """An earlier value, rearranged, or a new load. Unless `full`, it may only broadcast to the shape."""
        fitting = [
            (value, places)
            for value in self.values
            if not (exact and value.error) and (places := self._places(value.shape, shape)) is not None
        ]
        fresh = [pair for pair in fitting if pair[0].code not in self.used]
        if fitting and self.chance(0.9 if fresh else 0.5):
            value = self._arranged(*self.random.choice(fresh or fitting[-4:]), shape, full)
        else:
            value = self.load(shape, dtype if dtype and self.chance(0.8) else self.choose(*COMMON, *FP8, "bool"))
        return self.convert(value, dtype or (value.dtype if value.dtype in COMMON else "float32"), limit)

    def convert(self, value, dtype, limit=math.inf):
        """Bring a value within a limit, then into a dtype that holds it."""
        if value.dtype == dtype and value.bound <= limit:
            return value
        code, limit, error = value.code, min(limit, LIMITS[dtype]), value.error
        if value.dtype in FP8:
            code = f"{code}.astype(tk.float32)"
        if dtype == "bool":
            return Value(f"({code} > {self.choose(0, 0, 1)})", value.shape, dtype, 1)
        if value.bound > limit:
            limit = min(int(limit), self.choose(3, 7, 12, 100))
            low = 0 if value.dtype[0] == "u" else -limit
            code = f"({code} % {limit + 1})" if not error and self.chance(0.6) else f"tk.clip({code}, {low}, {limit})"
        if dtype[0] == "u" and value.dtype[0] != "u" and value.dtype != "bool":
            code = f"abs({code})"
        bound = min(value.bound, limit)
        error += bound / LIMITS[dtype] if error else 0
        code += f".astype(tk.{dtype})" * (dtype != value.dtype or dtype in FP8)
        return Value(code, value.shape, dtype, bound, error)

    def _places(self, own, shape):
        """Where each axis of a value goes in a shape. A tile may also cut a whole axis of its extent."""
        places = []
        for axis in own:
            free = [place for place in range(len(shape)) if place not in places]
            matches = [place for place in free if shape[place] == axis]
            matches = matches or [place for place in free if self.extents(shape)[place] == axis]
            if not matches:
                return None
            places.append(matches[0])
        return places

    def _arranged(self, value, places, shape, full):
        self.used.add(code := value.code)
        cuts = [shape[place] if shape[place] != axis else ":" for axis, place in zip(value.shape, places)]
        if set(cuts) - {":"}:
            code += f"[{', '.join(cuts)}]"
        if places != sorted(places):
            order = sorted(range(len(places)), key=places.__getitem__)
            code += ".T" if order == sorted(order, reverse=True) else f".transpose({order})"
        if 0 < len(places) < len(shape):
            code += f"[{', '.join(':' if place in places else 'None' for place in range(len(shape)))}]"
        if full and len(places) < len(shape):
            code = f"tk.broadcast_to({code}, {self.sizes(shape)})"
        return replace(value, code=code, shape=shape)

    def load(self, shape, dtype):
        bound = min(self.choose(1, 3, 3, 7), LIMITS[dtype])
        if not shape and dtype in COMMON and self.chance(0.3):
            scalar = self.add_input(
                "float" if dtype in FLOATS else "int", None, self.random.randint(0, bound), prefix="s"
            )
            return Value(f"tk.full((), {scalar}, tk.{dtype})", shape, dtype, bound)
        if shape and dtype in COMMON and self.chance(0.1):
            return self._unpack(shape)
        extents, items = list(self.extents(shape)), self.window(shape).split(", ") if shape else []
        is_padded = bool(shape) and self.chance(0.12)
        if shape and (is_padded or self.chance(0.35)):
            place = self.random.randrange(len(shape))
            items[place], extents[place] = self._subscript(shape[place], extents[place], is_padded)
        elif self.counters and self.chance(0.6):
            counter = self.choose(*self.counters)
            items, extents = [counter, *items], [self.counters[counter], *extents]

        view = "{}"
        if len(extents) > 1 and self.chance(0.12):
            view, extents = "{}.T", extents[::-1]
        elif len(extents) > 1 and self.chance(0.08):
            view, extents = f"{{}}.reshape({tuple(extents)})", [*extents[:-2], extents[-2] * extents[-1]]
        self.used.add(name := self.argument(dtype, extents, bound))
        source = f"tk.padded({view.format(name)}, {self.choose(0, 0, 1)})" if is_padded else view.format(name)
        is_whole = set(items) == {":"} and not is_padded
        return Value(source if is_whole else f"{source}[{', '.join(items) or '()'}]", shape, dtype, bound)

    def _subscript(self, axis, extent, is_padded):
        """Another way to index one axis, and the length that the array needs."""
        shift = self.choose(1, 3, 8, 16)
        if self.chance(0.4):
            rows = self.choose(1, 5, 40)
            dtype = self.choose("int32", "int64", "int8" if is_padded else "uint8")
            indices = self.add_input(dtype, (extent,), -2 * is_padded, rows - 1 + 2 * is_padded)
            return f"{indices}[{self.window([axis])}]", rows
        if is_padded:
            shift *= self.choose(1, -1)
            return f"{axis} + {shift}" if axis in self.tiles else f"{shift}:{extent + shift}", extent
        if axis in self.tiles:
            return self.choose((f"{axis} + {shift}", extent + shift), (f"2 * {axis}.index", 2 * extent))
        return self.choose(
            (f"{shift}:", extent + shift), (f":{extent}", extent + shift), ("::-1", extent), ("1::2", 2 * extent)
        )

    def _unpack(self, shape):
        field = self.choose("int4", "uint4", *PACKED)
        (bits, bound), (*outer, last) = PACKED[field], self.extents(shape)
        packed = self.add_input("uint8", (*outer, -(-last // 8) * bits), 0, 255, self.choose(*LAYOUTS))
        window = self.window(shape) + (str(last) if shape[-1] not in self.tiles else "")
        dtype = self.choose("float32", "float16", "bfloat16", "float32" if field[0] == "f" else "int32")
        code = f"tk.unpack({packed}, tk.{field})[{window}].astype(tk.{dtype})"
        return Value(f"tk.floor({code})" if field[0] == "f" else code, shape, dtype, bound)
