"""Random tile programs. Every tile size is pinned, so the interpreter and the compiler must agree on any of them."""

import linecache
import random

import numpy as np

import tkdsl as tk

TILE_SIZES = (16, 24, 32, 48, 64, 100, 128)
WHOLE_SIZES = (3, 16, 40, 64, 80)


class Program:
    def __init__(self, seed):
        self.random = choose = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.narrow = choose.choice(["float16", "float16", "bfloat16", "float32"])
        self.steps = {axis: choose.choice(TILE_SIZES) for axis in "mk"}
        self.lengths = {axis: choose.choice([1, step, 2 * step + 8, 2 * step - 3]) for axis, step in self.steps.items()}
        self.lengths |= {axis: choose.choice(WHOLE_SIZES) for axis in "de"}
        self.arguments, self.outputs, self.lines = {}, [], []
        self.values, self.axes, self.depth, self.count = [], ["m", "d", "e"], 2, 0
        self.statements(choose.randint(1, 4))
        if choose.random() < 0.8:
            self.loop()
        self.statements(choose.randint(1, 3))
        for value in self.values[-2:]:
            self.store(*value)

    def emit(self, line):
        self.lines.append("    " * self.depth + line)

    def define(self, code, axes):
        self.count += 1
        self.emit(f"v{self.count} = {code}")
        self.values.append((f"v{self.count}", axes))
        return f"v{self.count}"

    def shape(self, axes):
        return "(" + "".join(f"{axis if axis in self.steps else self.lengths[axis]}, " for axis in axes) + ")"

    def window(self, axes):
        return ", ".join(axis if axis in self.steps else ":" for axis in axes) or "()"

    def load(self, axes):
        dtype = self.random.choice([self.narrow] * 3 + ["float32"])
        pitch = self.random.choice([1, 8, 8])
        stored = [-(-self.lengths[axis] // pitch) * pitch for axis in axes]
        array = np.array(
            self.numbers.standard_normal(stored), getattr(tk, dtype).dtype, order=self.random.choice("CCF")
        )
        self.arguments[name := f"x{len(self.arguments)}"] = array[(*(slice(self.lengths[axis]) for axis in axes), ...)]
        return f"{name}[{self.window(axes)}]"

    def operand(self, axes):
        """Something of just this shape: an earlier value, rearranged and broadcast, or a new load."""
        fitting = [(name, own) for name, own in self.values if set(own) <= set(axes)]
        if not fitting or self.random.random() < 0.3:
            return self.load(axes)
        name, own = self.random.choice(fitting[-4:])
        order = [own.index(axis) for axis in axes if axis in own]
        code = f"{name}.transpose({order})" if order != sorted(order) else name
        if len(own) == len(axes):
            return code
        spread = ", ".join(":" if axis in own else "None" for axis in axes)
        return f"tk.broadcast_to({code}[{spread}], {self.shape(axes)})"

    def pick_axes(self):
        if self.values and self.random.random() < 0.7:
            axes = self.random.choice(self.values[-3:])[1]
            if axes:
                return tuple(self.random.sample(axes, len(axes))) if self.random.random() < 0.3 else axes
        return tuple(self.random.sample(self.axes, self.random.choice([1, 2, 2, 2])))

    def statements(self, count):
        for _ in range(count):
            self.random.choice([self.product] * 3 + [self.mix, self.mix, self.reduce, self.mask, self.branch])()

    def product(self):
        rows, inner, columns = self.random.sample(self.axes, 3)
        left, right = (f"{self.operand(axes)}.astype(tk.{self.narrow})" for axes in ((rows, inner), (inner, columns)))
        addend = f"{self.operand((rows, columns))} + " * (self.random.random() < 0.4)
        scale = self.random.choice(["", " / 8"])
        self.define(f"{addend}{left} @ {right}{scale}", (rows, columns))

    def mix(self):
        axes = self.pick_axes()
        form = self.random.choice(["{} + {}", "{} * tk.tanh({} / 8)", "tk.maximum({}, {})", "{} - 1 / (1 + abs({}))"])
        self.define(form.format(*(f"{self.operand(axes)}.astype(tk.float32)" for _ in "ab")), axes)

    def reduce(self):
        axes = self.pick_axes()
        gone = self.random.sample(range(len(axes)), self.random.choice([1, 1, len(axes)]))
        code = f"{self.operand(axes)}.astype(tk.float32).{self.random.choice(['mean', 'max', 'min'])}({tuple(gone)})"
        self.define(code, tuple(axis for i, axis in enumerate(axes) if i not in gone))

    def mask(self):
        axes = tuple(self.random.sample(self.axes, 2))
        rows, columns = (f"{axis}.index" if axis in self.steps else f"tk.arange({self.lengths[axis]})" for axis in axes)
        test = f"{rows}[:, None] + {self.random.randint(-40, 40)} {self.random.choice(['<', '>='])} {columns}"
        self.define(f"tk.where({test}, {self.operand(axes)}.astype(tk.float32), 0.5)", axes)

    def branch(self):
        axes, axis = self.pick_axes(), self.random.choice([axis for axis in self.axes if axis in self.steps])
        name = self.define(f"{self.operand(axes)}.astype(tk.float32)", axes)
        self.emit(f"if {axis}.start != {self.steps[axis]}:")
        self.nested([(name, axes)], 1)

    def nested(self, carried, count):
        outer, self.depth = list(self.values), self.depth + 1
        self.statements(count)
        if "k" in self.axes and self.random.random() < 0.3:
            self.store(*self.values[-1])
        for name, axes in carried:
            if len(axes) == 2 and "k" in self.axes and "k" not in axes and self.random.random() < 0.7:
                left, right = (self.operand(pair) for pair in ((axes[0], "k"), ("k", axes[1])))
                self.emit(f"{name} += {left}.astype(tk.{self.narrow}) @ {right}.astype(tk.{self.narrow})")
            else:
                self.emit(f"{name} = {name} / 2 + {self.operand(axes)}")
        self.values, self.depth = outer, self.depth - 1

    def loop(self):
        shapes = [self.pick_axes() for _ in range(self.random.randint(1, 2))]
        carried = [(self.define(f"{self.operand(axes)}.astype(tk.float32)", axes), axes) for axes in shapes]
        self.emit(f"for k in tk.tiles(K, size={self.steps['k']}):")
        self.axes.append("k")
        self.nested(carried, self.random.randint(0, 4))
        self.axes.pop()

    def store(self, name, axes):
        """Into zeros, with one slot for each tile of the loops that the value does not span."""
        missing = [axis for axis in self.axes if axis in self.steps and axis not in axes]
        slots = [f"{axis}.start // {self.steps[axis]}" for axis in missing]
        shape = [-(-self.lengths[axis] // self.steps[axis]) for axis in missing] + [self.lengths[axis] for axis in axes]
        dtype = self.random.choice([self.narrow, "float32"])
        self.arguments[output := f"out{len(self.outputs)}"] = np.zeros(shape, getattr(tk, dtype).dtype)
        self.outputs.append(output)
        self.emit(f"{output}[{', '.join(slots + [self.window(axes)] * bool(axes))}] = {name}")

    @property
    def source(self):
        heading = [
            f"def program({', '.join(self.arguments)}, M, K):",
            f"    for m in tk.grid(tk.tiles(M, size={self.steps['m']})):",
        ]
        return "\n".join([*heading, *self.lines, ""])

    def kernel(self):
        file, scope = f"<program {id(self)}>", {"tk": tk}
        linecache.cache[file] = len(self.source), None, self.source.splitlines(keepends=True), file
        exec(compile(self.source, file, "exec"), scope)
        return tk.kernel(scope["program"])

    def run(self, bound):
        arguments = {name: np.zeros_like(x) if name in self.outputs else x for name, x in self.arguments.items()}
        bound(*arguments.values(), self.lengths["m"], self.lengths["k"])
        return tuple(arguments[name].astype(np.float64) for name in self.outputs)
