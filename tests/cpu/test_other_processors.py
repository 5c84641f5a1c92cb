"""Code for processors that the host is not: run under QEMU where it can be, and otherwise disassembled."""

import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path

import attention_tiled
import layer_norm
import matmul
import numpy as np
import pytest
from cpu.kit import assert_close, random, sample
from support import require_program

import tkdsl as tk
from tkdsl.backends.cpu.backend import Cpu
from tkdsl.backends.cpu.compiler import compile_program
from tkdsl.backends.cpu.executable import sizes_and_strides
from tkdsl.lowering.cpu.targets import Machine

BASE, SHAPES, SCRATCH = 0x2000000000, 2048, 4096  # the address of the memory image, and two offsets in it
HARNESS = f"""
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>
extern void kernel(char *), measure(char *, char *);
int main(int count, char **names) {{
    int file = open(names[1], O_RDWR);
    long length = lseek(file, 0, SEEK_END);
    char *slots = mmap((void *){BASE}, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0);
    names[2][0] == 'm' ? measure(slots, slots + {SHAPES}) : kernel(slots);
    return 0;
}}
"""


def machine(triple, cpu, features):
    return Machine(f"{triple}-unknown-linux-gnu", cpu, features, 64 << 10, 1 << 20, 1)


NEON = machine("aarch64", "generic", "+neon")
NEON_WITH_DOTS = machine("aarch64", "neoverse-v1", "+neon,+dotprod,+bf16,-sve")
ZEN_4 = machine("x86_64", "znver4", "+sse2,+avx2,+fma,+f16c,+avx512bw,+avx512bf16,+avx512vnni")


@dataclass(frozen=True)
class Foreign(Cpu):
    """Leaves an object file in `folder`, and runs it there on an image of memory."""

    folder: Path = Path()

    def build(self, function, assumptions):
        program = compile_program(function, assumptions, self.machine)
        (self.folder / "kernel.o").write_bytes(program.machine_code)
        if not self.machine.is_arm:
            raise tk.BackendError("no emulator runs this")
        (self.folder / "main.c").write_text(HARNESS)
        link = [require_program("aarch64-linux-gnu-gcc"), "-static", "main.c", "kernel.o", "-lm", "-o", "main"]
        subprocess.run(link, cwd=self.folder, check=True)
        return lambda call: self.run(function, program, call)

    def run(self, function, program, call):
        fixed = struct.pack("3Q", BASE + SCRATCH, 0, 1) + sizes_and_strides(function, call)
        lengths = np.frombuffer(self.emulate("measure", fixed.ljust(SCRATCH, b"\0")), np.int64, offset=SHAPES)
        made = [call.allocate(shape, dtype) for shape, dtype in program.shapes(lengths.tolist())]
        image, offsets = bytearray(SCRATCH + program.scratch_bytes), []
        for view in (*call.arguments, *made):
            offsets.append(len(image))
            image += view.numpy().tobytes("A") + bytes(-view.numpy().nbytes % 64)
        slots = fixed + struct.pack(f"{len(offsets)}Q", *(BASE + offset for offset in offsets))
        image = self.emulate("kernel", slots + image[len(slots) :])
        for view, offset in zip(made, offsets[len(call.arguments) :]):
            array = view.numpy()
            array[...] = np.frombuffer(image, array.dtype, array.size, offset).reshape(array.shape)
        return made[: program.results]

    def emulate(self, entry, image):
        (self.folder / "image").write_bytes(image)
        command = [require_program("qemu-aarch64"), "-cpu", "max", "./main", "image", entry]
        subprocess.run(command, cwd=self.folder, check=True)
        return (self.folder / "image").read_bytes()


@pytest.fixture
def run_on(tmp_path, monkeypatch):
    def run(processor, kernel, *args, **constants):
        with monkeypatch.context() as patch:
            patch.setattr("tkdsl.runtime.kernel.find_backend", lambda *_: Foreign(processor, folder=tmp_path))
            return kernel.on("cpu")(*args, **constants)

    return run


def disassembly(folder, program):
    return subprocess.check_output([require_program(program), "-d", folder / "kernel.o"], text=True)


@tk.kernel
def functions(x):
    return tk.exp(x), tk.log(abs(x)), tk.tanh(x), tk.erf(x), tk.sin(x * 1e5), tk.cos(x), (x * 99).astype(tk.int8) // 3


@tk.kernel
def indexing(x):
    codes, totals = tk.unpack((x * 99).astype(tk.uint8), tk.uint3).astype(tk.int32), tk.zeros((8, x.shape[1]))
    tk.atomic_add(totals[codes[:, 0]], x.cumsum(1))
    return totals, x[:, ::-2] + x[0, codes[:, : x.shape[1] // 2]]


CASES = {
    "matmul": (matmul.matmul, [(45, 70), (70, 83)], np.float32, {}),
    "matmul of doubles": (tk.kernel(lambda a, b: a @ b.T), [(45, 70), (83, 70)], np.float64, {}),
    "attention": (attention_tiled.attention_tiled, [(1, 2, 150, 24)] * 3, np.float16, {"causal": True}),
    "layer norm": (layer_norm.layer_norm, [(5, 333), (333,), (333,)], np.float32, {}),
    "functions": (functions, [(999,)], np.float32, {}),
    "indexing": (indexing, [(9, 70)], np.float32, {}),
}


@pytest.mark.parametrize("name", sample(["attention", "functions", "indexing"], CASES))
@pytest.mark.sampled(2)
def test_neon(name, run_on, tmp_path):
    kernel, shapes, dtype, constants = CASES[name]
    arrays = [random(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    assert_close(run_on(NEON, kernel, *arrays, **constants), kernel.on("interpreter")(*arrays, **constants))
    assert ("fadd\tv" if name == "indexing" else "fmla\tv") in disassembly(tmp_path, "aarch64-linux-gnu-objdump")


@pytest.mark.parametrize("orders", sample(["CC"], ["FF"]))
@pytest.mark.parametrize(
    ("dtype", "instruction"), sample([(tk.bfloat16, "bfdot"), (tk.int8, "sdot")], [(tk.uint8, "udot")])
)
def test_arm_dot_instructions(dtype, instruction, orders, run_on, tmp_path):
    kernel = tk.kernel(lambda a, b: a @ b)
    a, b = (np.asarray(random(shape, dtype), order=order) for shape, order in zip([(37, 45), (45, 83)], orders))
    assert_close(run_on(NEON_WITH_DOTS, kernel, a, b), kernel.on("interpreter")(a, b))
    assert instruction in disassembly(tmp_path, "aarch64-linux-gnu-objdump")


@pytest.mark.parametrize(("dtype", "instruction"), [(tk.bfloat16, "vdpbf16ps"), (tk.int8, "vpdpwssd")])
def test_x86_dot_instructions_fill_the_register_block(dtype, instruction, run_on, tmp_path):
    with pytest.raises(tk.BackendError, match="no emulator"):
        run_on(ZEN_4, tk.kernel(lambda a, b: a @ b), random((300, 300), dtype), random((300, 300), dtype))
    lines = disassembly(tmp_path, "objdump").splitlines()
    assert len({line.rsplit(",")[-1] for line in lines if instruction in line and "zmm" in line}) >= 24
