"""What users build: the header as C, the example with nvcc and CMake, and the command line's files."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import matmul
import numpy as np
import pytest
import softmax
from cpp import kernels
from cpp.fake_runtime import FakeRuntime
from cpp.harness import STUB, build_library
from support import python_path, require, require_program

import tkdsl as tk
from tkdsl.backends.cuda.launch.driver import require_gpu
from tkdsl.backends.cuda.launch.launcher import device_arch
from tkdsl.cli import main

EXAMPLES = Path(matmul.__file__).parent


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0 and "warning" not in done.stderr, done.stdout + done.stderr
    return done.stdout


def build_example(folder, *options):
    environment = os.environ | {"CUDACXX": require_program("nvcc"), "PYTHONPATH": python_path(EXAMPLES.parent)}
    cmake = require_program("cmake")
    run(
        cmake, "-S", EXAMPLES / "cpp", "-B", folder, f"-DPython3_EXECUTABLE={sys.executable}", *options, env=environment
    )
    run(cmake, "--build", folder, env=environment)
    return folder / "classify"


@pytest.fixture
def arch():
    try:
        require_gpu()
    except tk.BackendError as error:
        pytest.skip(error.message)
    return device_arch(0)


@pytest.mark.thorough
def test_headers_are_strict_c_and_need_no_cuda(linked, tmp_path):
    headers = [built.header for built in linked[1].values()]
    (tmp_path / "user.c").write_text("#include <complex.h>\n#include <stdio.h>\n" + "".join(headers * 2))
    run(
        require_program("cc"),
        "-std=c99",
        "-pedantic",
        "-Wall",
        "-Wstrict-prototypes",
        "-fsyntax-only",
        tmp_path / "user.c",
    )


@pytest.mark.thorough
def test_the_example_builds_and_is_right_on_the_simulator(tmp_path, capfd):
    require("cupy")
    program = build_example(tmp_path, "-DCMAKE_CXX_FLAGS=-fPIC", "-DCMAKE_CUDA_FLAGS=-Xcompiler=-fPIC")
    assert not any(name in run("ldd", program) for name in ("libcuda.", "python"))
    refused = subprocess.run([program], capture_output=True, text=True, env={"CUDA_VISIBLE_DEVICES": ""})
    assert refused.returncode == 1 and refused.stderr.startswith("error: ")

    library = build_library(tmp_path, STUB, *tmp_path.glob("CMakeFiles/classify.dir/*.o"))
    linear = matmul.matmul.compile("f16[M, K], f16[K, N]:T, f16[N]").named("linear")
    runtime = FakeRuntime(library, [linear, softmax.softmax.compile("f16[M, N]")])
    runtime.simulate = True
    assert (library.main(), runtime.faults, runtime.allocations) == (0, [], {})
    ctypes.CDLL(None).fflush(None)
    assert "agrees" in capfd.readouterr().out


@pytest.mark.thorough
def test_nvcc_builds_every_launcher_without_a_warning_into_one_program(linked, tmp_path):
    for name, built in linked[1].items():
        (tmp_path / "kernel.cu").write_text(built.source)
        run(require_program("nvcc"), f"-arch={built._module.arch}", "-c", "kernel.cu", "-o", f"{name}.o", cwd=tmp_path)
    (tmp_path / "main.c").write_text("int main(void) { return 0; }")
    run("nvcc", "main.c", *tmp_path.glob("*.o"), cwd=tmp_path)


@pytest.mark.gpu
def test_the_example_is_right_on_a_gpu(arch, tmp_path):
    assert "agrees" in run(build_example(tmp_path, f"-DARCH={arch}"), timeout=60)


@pytest.mark.gpu
def test_a_graph_captures_a_loop_of_launches_and_its_temporaries(arch, tmp_path):
    cupy = require("cupy")
    (tmp_path / "kernel.cu").write_text(kernels.iterate.compile(arch=arch).source)
    run(require_program("nvcc"), f"-arch={arch}", "-shared", "-Xcompiler", "-fPIC", "kernel.cu", cwd=tmp_path)
    launch = ctypes.CDLL(tmp_path / "a.out").iterate_launch
    launch.argtypes = [*[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 2, *[ctypes.c_float] * 2, ctypes.c_void_p]
    x, total, counts = cupy.zeros(3001, "f4"), cupy.empty(3001, "f4"), cupy.empty(15, "i8")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        code = launch(x.data.ptr, None, total.data.ptr, counts.data.ptr, len(x), 7, 2.5, 0.125, stream.ptr)
        graph = stream.end_capture()
        assert code == 0
        for top in (1, 2):
            x[:] = cupy.linspace(-2, top, len(x))
            graph.launch()
            wanted = kernels.iterate.on("interpreter")(x.get(), 7, np.float32(2.5), np.float16(0.125))
            for ours, theirs in zip((total, counts), wanted):
                np.testing.assert_allclose(ours.get(), theirs, rtol=1e-5)


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("tkdsl.backends.cuda.toolchain.nvrtc.is_available", lambda: False)
    Path("own.py").write_text("import tkdsl as tk\n@tk.kernel(example='f32[N]')\ndef double(x):\n    return 2 * x\n")
    return lambda options: main(["compile", "own.py", *options.split()])


@pytest.mark.parametrize(
    "options, files, function",
    [
        ("--header", {"double.cu", "double.h"}, "double_launch"),
        ("--header -o a.b.cu", {"a.b.cu", "a.b.h"}, "double_launch"),
        ("--header api.hpp --name twice", {"twice.cu", "api.hpp"}, "twice_launch"),
        ("-o only.h", {"only.h"}, "double_shapes"),
    ],
)
def test_where_the_header_goes(command, options, files, function):
    assert command(options) == 0
    assert {path.name for path in Path().glob("*.*")} == {"own.py", *files}
    assert all(function in Path(name).read_text() for name in files)


@pytest.mark.parametrize(
    "options, expected",
    [
        ("--header own.py", "own source"),
        ("--header --emit ir", "--emit h"),
        ("--header same.cu -o same.cu", "both"),
        ("--name 2x", "cannot name"),
        ("--name=", "cannot name"),
    ],
)
def test_a_bad_header_or_name_writes_nothing(command, options, expected, capsys):
    assert command(options) == 1 and expected in capsys.readouterr().err
    assert [path.name for path in Path().glob("*.*")] == ["own.py"]
