"""The state of printing one kernel: its parameters, and the C for each value."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import cast

from tkdsl.backends.cuda.codegen import scalars
from tkdsl.backends.cuda.codegen.index_expressions import FIRST, Number, coordinate, minus, squeeze, total
from tkdsl.backends.cuda.codegen.lines import INDENT, Lines
from tkdsl.backends.cuda.codegen.scalars import C_TYPES, fits_int, grouped, literal, size_code
from tkdsl.backends.cuda.launch import plan
from tkdsl.ir.builder import size_of
from tkdsl.ir.core import INDEX, LoopAxis, Op, Tensor, Value
from tkdsl.ir.dtypes import DType, bool_, float16, float32, int32, int64
from tkdsl.ir.layouts import Layout, places
from tkdsl.ir.ops import OPS, written_memory
from tkdsl.ir.ops.scheduled import Role, layout_of
from tkdsl.ir.sizes import Size, Symbol, at_most
from tkdsl.lowering.gpu.layouts.views import Arranged
from tkdsl.lowering.gpu.mma.permuted_operands import digits_before
from tkdsl.lowering.gpu.peepholes.paired_floats import has_pairs

MOST_THREADS = 1024
LONGEST_INLINE = 6  # ops in one expression
_ABSORBING = {"reduce", "partial", "mma", "warp_mma", "store_shared", "if", "store", "tma_store"}
_ABSORBING |= {"gather", "take", "shuffle", "scatter", "send", "copy", "stage", "permute", "write_slot"}


def register_count(value: Value) -> int:
    return layout_of(value).register_count


def _is_paired(op: Op | None) -> bool:
    if op is None or op.name == "exponent":  # That one has a printer of its own.
        return False
    return "paired" in op.attributes or ("polynomial" in op.attributes and has_pairs(op.result))


def _label(value: Value) -> str:
    """The user's name for a value or, failing that, one that says where it comes from."""
    op = source = value.producer
    for _ in range(LONGEST_INLINE):
        if value.name or not (op and source and source.operands):
            break
        operand = max(source.operands, key=lambda operand: (operand.rank, bool(operand.name)))
        if operand.name:
            suffixes = {"cast": value.dtype.short, "load": "tile", "mask": "masked"}
            return f"{operand.name}_{op.attributes.get('kind') or suffixes.get(op.name, op.name)}"
        source = operand.producer
    return value.name or "t"


def _carried_operands(grid: Op) -> tuple[set[Value], set[Value]]:
    """The loop-carried tiles that only MMAs read, which stay packed in 32-bit words, and the tiles assigned to them."""
    loops, users = [op for op in grid.walk() if op.name == "for"], defaultdict(list)
    for op in (op for op in grid.walk() if op.name != "mma_wait"):
        for i, view in enumerate(map(Arranged.of, op.operands)):
            users[view.source].append((op, i))
    packed, sources = set[Value](), set[Value]()

    def only_multiplied(value: Value) -> bool:
        return all(
            (op.name == "mma" and i < 2)
            or (op.name == "arrange" and not Arranged.of(op.result).broadcasts)
            or (op.name == "for" and op.carried[i] in packed and len(users[value]) == 1)
            for op, i in users[value]
        )

    for loop in reversed(loops):
        for initial, carried, new, result in zip(loop.operands, loop.carried, loop.body.yielded, loop.results):
            is_read = isinstance(carried.type, Tensor) and users[carried]
            if is_read and only_multiplied(carried) and only_multiplied(result):
                packed.update((carried, result))
                sources.update((initial, new))
    return packed, sources


class Emitter(Lines):
    def __init__(self, grid: Op) -> None:
        super().__init__()
        self.grid = grid
        self.block_index = "blockIdx.x"
        self.role: Role | None = None
        self.named_barrier = 0  # the ID of the barrier that synchronises this role's threads
        self.has_async_mma = False
        self.wrappers: dict[str, str] = {}
        self.parameters: dict[plan.Parameter, tuple[str, str]] = {}  # each with its type and name
        self.rings: dict[str, str] = {}
        self.turn_rings: dict[str, list[str]] = {}  # one for each turn, and last, that of a consumer's own warpgroup
        self.first_slots: dict[Value, int] = {}  # where each tile of a ring of several slots lies in the first
        self.row_pointers: dict[Op, str] = {}  # for each gather into a channel, what was hoisted out of its loop
        self.row_masks: dict[Op, str] = {}
        self.guards: list[str] = []  # conditions on every store, atomic and print
        self.stepped: dict[Op, str] = {}  # the address of each access whose loop steps a pointer for it
        self.variables: dict[Value, str] = {}
        self.packed, self._to_pack = _carried_operands(grid)
        self.inlined: dict[Value, int] = {}  # with the number of ops in the expression
        self.written = written_memory(grid)
        self.changing = {memory for op in grid.walk() if op.name == "grid_wait" for memory in op.operands}
        self.home = {v: block for op in grid.walk() for block in op.regions for v in block.defined()}
        readers = [(op, block) for outer in grid.walk() for block in outer.regions for op in block.ops]
        self.uses = Counter(value for op, _ in readers if op.name != "mma_wait" for value in op.inputs())
        self.last_user = {value: (op, block) for op, block in readers if op.name != "mma_wait" for value in op.inputs()}
        self._thread_offsets: dict[str, str] = {}
        self._thread_offsets_at = (0, 1)

    def use(self, wrapper: tuple[str, str]) -> str:
        self.wrappers.setdefault(*wrapper)
        return wrapper[0]

    def take_turn(self, turn: int) -> None:
        self.rings.update({name: rings[turn] for name, rings in self.turn_rings.items()})

    # Parameters

    def parameter(self, parameter: plan.Parameter, type: str, name: str) -> str:
        if parameter not in self.parameters:
            self.parameters[parameter] = type, self.names.fresh(name, outermost=True)
        return self.parameters[parameter][1]

    def pointer(self, memory: Value) -> str:
        # `__restrict__` would let the compiler move accesses across barriers, and the wait for earlier launches.
        type = f"{C_TYPES[memory.dtype]}*"
        if memory not in self.written:
            type = f"const {type}" if memory in self.changing else f"const {type} __restrict__"
        return self.parameter(plan.Pointer(memory), type, memory.name or "result")

    def stride(self, memory: Value, axis: int) -> str:
        return self.parameter(plan.Stride(memory, axis), "int64", f"{memory.name or 'result'}_stride{axis}")

    # Values

    def size(self, size: Size) -> str:
        return size_code(size, self._symbol)

    def _symbol(self, symbol: Symbol) -> str:
        return grouped(self.element(cast(Value, symbol)))

    def small_size(self, size: Size) -> str:
        """As an `int` to compare with positions in a tile, or to give to TMA."""
        return self.size(size) if fits_int(size - 65536) and fits_int(size) else f"clamp({self.size(size)})"

    def start_thread_offsets(self) -> None:
        """Marks the point at which thread offsets will be declared, so that all later code can see them."""
        self._thread_offsets, self._thread_offsets_at = {}, (len(self.lines), self.depth)

    def thread_offset(self, layout: Layout, axis: int | None) -> str:
        """This thread's first coordinate along `axis`. For the axis None, it is the index of the thread's replica."""
        threads = MOST_THREADS if self.role and not self.role.computes else layout.thread_count
        code = str(coordinate(Number.counter("tid", threads), layout.threads, axis))
        if code not in ("0", "tid") and code not in self._thread_offsets:
            name = self._thread_offsets[code] = self.names.fresh("replica" if axis is None else "thread_offset", True)
            position, depth = self._thread_offsets_at
            self.lines.insert(position + len(self._thread_offsets) - 1, f"{INDENT * depth}const int {name} = {code};")
        return self._thread_offsets.get(code, code)

    def coordinate(self, layout: Layout, axis: int, i: Number) -> str:
        """Where this thread's register `i` lies along `axis`."""
        return total([self.thread_offset(layout, axis), coordinate(i, layout.registers, axis)])

    def first_replica(self, layout: Layout | None) -> list[str]:
        """The condition, if any, that selects one of the threads that hold an element. All threads hold a scalar."""
        replica = self.thread_offset(layout, None) if layout is not None else "tid"
        return [] if replica == "0" else [f"{replica} == 0"]

    def declare(self, value: Value, name: str = "") -> str:
        variable = self.variables[value] = self.names.fresh(name or _label(value))
        self.line(f"{C_TYPES[value.dtype]} {variable}{f'[{register_count(value)}]' if value.rank else ''};")
        return variable

    def assign(self, variable: str, value: Value, element: Callable[[Number], str] | None = None) -> None:
        if element is None and value in self.inlined and _is_paired(value.producer):
            return self.assign_pairs(variable, value, lambda i: self.pair(value, i))
        code = element or (lambda i: self.element(value, i))
        return self.each(register_count(value), lambda i: f"{variable}{f'[{i}]' if value.rank else ''} = {code(i)};")

    def assign_pairs(self, variable: str, value: Value, pair: Callable[[Number], str]) -> None:
        self.each(register_count(value), lambda i: f"set_floats({total([variable, i])}, {pair(i)});", 2)

    def pair(self, value: Value, i: Number) -> str:
        """Registers `i` and `i + 1` of a tile of float32."""
        if value not in self.inlined or not _is_paired(op := value.producer):
            return scalars.floats(self.element(value, i), self.element(value, i + 1))
        assert op is not None
        return scalars.paired(op.name, [self.pair(x, i) for x in op.operands], op.attributes, str(i))

    def position(self, axis: LoopAxis) -> tuple[str, str]:
        """The type and the new name of a loop's variable."""
        name = self.variables[axis.position] = self.names.fresh(axis.position.name or "at")
        narrow = fits_int(axis.range.start) and fits_int(axis.range.stop + (axis.range.step or 1))
        return "int" if narrow else "int64", name

    def packed_word(self, value: Value, i: Number) -> str:
        """The 32 bits that start at register `i`."""
        return self._word(value, [i + offset for offset in range(4 // value.dtype.itemsize)])

    def _word(self, value: Value, registers: list[Number]) -> str:
        """One conversion from float32, or one multiplication of 16-bit floats, makes two elements at once."""
        source, type = value if (view := Arranged.of(value)).broadcasts else view.source, C_TYPES[value.dtype]
        op = source.producer if source in self.inlined and value.dtype.is_narrow_float else None
        if op and op.name == "permute":
            return self._word(op.operands[0], [_before_permute(op, i) for i in registers])
        if op and op.name == "mul" and value.dtype.itemsize == 2:
            a, b = (self._word(operand, registers) for operand in op.operands)
            return f"multiply_pairs<{literal(value.dtype is float16, bool_)}>({a}, {b})"
        if op and op.name == "cast" and op.operands[0].dtype is float32:
            return f"pack_{type}({', '.join(self.element(op.operands[0], i) for i in registers)})"
        return f"pack<{type}>({', '.join(self.element(value, i) for i in registers)})"

    def pack(self, variable: str, value: Value) -> None:
        count, each = register_count(value), 4 // value.dtype.itemsize
        self.each(count, lambda i: f"{variable}[{i.digit(each, count)}] = {self.packed_word(value, i)};", each)

    def in_words(self, value: Value) -> str:
        """A variable that holds `value` as an MMA fragment, with neighbouring elements packed into one register."""
        if (source := Arranged.of(value).source) in self.packed:
            return self.variables[source]
        name = self.names.fresh(f"{_label(value)}_packed")
        self.line(f"unsigned {name}[{register_count(value) * value.dtype.itemsize // 4}];")
        self.pack(name, value)
        return name

    def materialise(self, value: Value, name: str = "") -> str:
        """A variable that holds `value`, and that the caller may overwrite if this is the value's only use."""
        name = name or value.name
        dying = next((leaf for leaf in self._leaves(value) if self._may_overwrite(leaf, value, name)), None)
        if dying is value:
            return self.variables[value]
        if dying:
            variable = self.variables[dying]
        else:
            variable = self.names.fresh(name or _label(value))
            if not value.rank:
                self.line(f"{C_TYPES[value.dtype]} {variable} = {self.element(value)};")
                return variable
            self.line(f"{C_TYPES[value.dtype]} {variable}[{register_count(value)}];")
        if self._is_cast_to_pairs(value):  # Or ptxas would split each pair to store it, and join it again for an MMA.
            self.each(register_count(value), lambda i: f"set_pair({variable} + {i}, {self.packed_word(value, i)});", 2)
        else:
            self.assign(variable, value)
        return variable

    def _is_cast_to_pairs(self, value: Value) -> bool:
        cast = value.made_by("cast") if value in self.inlined and "adds_along" in self.grid.attributes else None
        is_pairs = value.dtype.is_narrow_float and value.dtype.itemsize == 2 and register_count(value) % 2 == 0
        return bool(cast and cast.operands[0].dtype is float32 and is_pairs)

    def array(self, value: Value, name: str) -> str:
        """A variable that holds `value`, to be read only."""
        return self.variables.get(value) or self.materialise(value, value.name or name)

    def _leaves(self, value: Value) -> Iterator[Value]:
        if value in self.variables:
            yield value
        elif value in self.inlined and value.producer and OPS[value.producer.name].elementwise:
            for operand in value.producer.operands:
                yield from self._leaves(operand)

    def _may_overwrite(self, leaf: Value, value: Value, name: str) -> bool:
        dies_here = self.uses[leaf] == 1 and self.last_user[leaf][1] is self.home.get(leaf)
        return dies_here and bool(leaf.rank) and leaf.type == value.type and (leaf is value or leaf.name == name)

    def define(self, op: Op) -> None:
        """Views and indices are inlined into their users, as are unnamed values with one use in the same block."""
        value = op.result
        weight = self.inlined[value] = 1 + sum(self.inlined.get(operand, 0) for operand in op.operands)
        if op.name in ("const", "index", "iota", "arrange"):
            self.inlined[value] = 0
            return
        user, block = self.last_user.get(value, (op, None))
        if user.name == "arrange" and self.uses[user.result] == 1 and not Arranged.of(user.result).broadcasts:
            user, block = self.last_user[user.result]
        absorbs = user.name in _ABSORBING or OPS[user.name].elementwise or value in self._to_pack
        takes_words = user.name in ("mma", "warp_mma", "permute") or "layout" in user.attributes
        is_operand = value in self._to_pack or takes_words
        is_packed = is_operand and (op.name in ("cast", "permute") or (op.name == "mul" and value.dtype.itemsize == 2))
        has_one_local_use = self.uses[value] <= 1 and block is self.home[value]
        if _is_paired(op) and not _is_paired(user):
            absorbs = False
        if (value.name and not is_packed) or not has_one_local_use or not absorbs or weight > LONGEST_INLINE:
            self.variables[value] = self.materialise(value)
            del self.inlined[value]

    def element(self, value: Value, i: Number = FIRST) -> str:
        """Register `i` of a tile, or a scalar."""
        if value in self.variables:
            return f"{self.variables[value]}[{i}]" if value.rank else self.variables[value]
        op = value.producer
        if op is None or not (value in self.inlined or op.name in ("const", "index")):
            dtype = int32 if value.type == INDEX and fits_int(value.size) else value.dtype
            return self.parameter(plan.Scalar(value, dtype), C_TYPES[dtype], value.name or "scalar")
        return self._expression(op, i)

    def _expression(self, op: Op, i: Number) -> str:
        dtype, layout = op.result.dtype, layout_of(op.result)
        if op.name == "const":
            return literal(op["value"], dtype)
        if op.name == "index":
            return _as(self.size(op["size"]), dtype, fits_int(op["size"]))
        if op.name == "iota":
            start = _as(self.size(op["start"]), dtype, fits_int(op["start"]))
            return total([start, self.coordinate(layout, 0, i)])
        if op.name == "arrange":
            kept = [digit.axis is not None and op["axes"][digit.axis] is not None for digit in layout.registers]
            return self.element(op.operands[0], squeeze(i, layout.registers, kept))
        if op.name == "permute":
            return self.element(op.operands[0], _before_permute(op, i))
        sizes = [size for operand in op.operands if (size := size_of(operand)) is not None]
        if dtype is bool_ and len(sizes) == 2 == len(op.operands) and op.operands[0].dtype is int64:
            return scalars.elementwise(op.name, list(map(self.size, sizes)), int64)
        if op.name in ("lt", "le", "gt", "ge") and self.uses[op.result] > 1 and (sides := self._as_distance(op, i)):
            return scalars.elementwise(op.name, sides, int32)
        operands = [self.element(operand, i) for operand in op.operands]
        if op.name == "mask":
            room = self.room(op["extent"], layout, op["axis"])
            inside = f"{coordinate(i, layout.registers, op['axis'])} < {room}"
            return f"{inside} ? {grouped(operands[0])} : {grouped(literal(op['fill'], dtype))}"
        return scalars.pointwise(op.name, operands, op.operands[0].dtype, dtype)

    def _as_distance(self, op: Op, i: Number) -> list[str] | None:
        """Two positions compare as one register and a constant, which is cheaper to repeat than to keep."""
        layout, threads, registers = layout_of(op.result), [], []
        for view in map(Arranged.of, op.operands):
            iota, axis = view.source.made_by("iota"), view.outer_axis(0)
            if not iota or axis is None or view.value.dtype is not int32 or not at_most(0, iota["start"]):
                return None
            threads.append(total([self.small_size(iota["start"]), self.thread_offset(layout, axis)]))
            registers.append(str(coordinate(i, layout.registers, axis)))
        return [minus(*threads), minus(*reversed(registers))]

    def room(self, limit: Size, layout: Layout, axis: int) -> str:
        """How far `limit` lies beyond this thread's first element along `axis`."""
        return minus(self.small_size(limit), self.thread_offset(layout, axis))


def _before_permute(op: Op, i: Number) -> Number:
    """Each thread already holds its elements, so a `permute` only renames registers."""
    wanted = digits_before(layout_of(op.result).registers, op["axis"], op["strides"])
    held = places(layout_of(op.operands[0]).registers)
    return sum((coordinate(i, wanted, d.axis).digit(d.stride, d.size) * place for d, place in held), FIRST)


def _as(code: str, dtype: DType, is_int: bool) -> str:
    return code if dtype is int32 and is_int else scalars.converted(code, dtype)
