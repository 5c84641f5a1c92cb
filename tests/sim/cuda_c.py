"""Compile the tests' CUDA C with NVRTC, which needs no GPU."""

from functools import cache
from pathlib import Path

from support import require

HERE = Path(__file__).parent


@cache
def compile_ptx(source: str, *options: str, arch: str = "sm_90a") -> str:
    """The PTX for a target. ptxas assembles it too, so no test runs PTX that a GPU would refuse."""
    nvrtc = require("cupy").cuda.nvrtc
    headers = require("cuda.pathfinder").find_nvidia_header_directory("cudart")
    program = nvrtc.createProgram('#include "hopper.cuh"\n' + source, "test.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"-arch={arch}", f"-I{HERE}", f"-I{headers}", *options])
        return nvrtc.getPTX(program).decode()
    except nvrtc.NVRTCError:
        raise AssertionError(nvrtc.getProgramLog(program)) from None
    finally:
        nvrtc.destroyProgram(program)


def wgmma_function(name: str, n: int, a_in_registers: bool, tail: str) -> str:
    """Define `name(d, a, b_descriptor, accumulate)`. `tail` holds the signs and transposes."""
    count, a_count = n // 2, 4 if a_in_registers else 1
    d, a = (", ".join(f"%{i}" for i in span) for span in (range(count), range(count, count + a_count)))
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    inputs = ", ".join(f'"r"(a[{i}])' for i in range(4)) if a_in_registers else '"l"(a)'
    a, a_parameter = (f"{{{a}}}", "const u32* a") if a_in_registers else (a, "u64 a")
    return f"""
    DEVICE void {name}(float (&d)[{count}], {a_parameter}, u64 b, int accumulate) {{
      asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{count + a_count + 1}, 0;"
                   "wgmma.mma_async.sync.aligned.m64n{n}k16.f32.f16.f16 {{{d}}}, {a}, "
                   "%{count + a_count}, p{tail}; }}" : {outputs} : {inputs}, "l"(b), "r"(accumulate));
    }}
    """
