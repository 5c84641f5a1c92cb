"""The `cuda` back end from call to result, against the stub driver."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import attention
import matmul
import numpy as np
import pytest
from launcher.fake_arrays import CUPY_STREAMS, TORCH_STREAMS, DLPackArray, InterfaceArray, fake_torch
from launcher.fake_gpu import SMALL_TENSOR_BIT, Context
from support import require

import tkdsl as tk
from tkdsl.backends import sim
from tkdsl.backends.cuda.launch import launcher, tensor_maps
from tkdsl.backends.cuda.launch.launcher import device_arch
from tkdsl.backends.cuda.launch.plan import BoundTensorMap
from tkdsl.runtime.interop.arrays import view_of

LEGACY = 1


def add_into(out, x):
    for t in tk.grid(tk.tiles(len(x))):
        out[t] += x[t]


def doubled(x):
    out = tk.empty_like(x)
    for t in tk.grid(tk.tiles(len(x))):
        out[t] = x[t] * 2
    return out


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float16)


def ones(length=40):
    return np.ones(length, np.float32)


def encode(gpu, array, box, swizzle):
    gpu.contexts.append(gpu.primary[0])
    return tensor_maps.encoder(BoundTensorMap(view_of(array, "x"), box, swizzle))(array.ctypes.data)


def assert_close(got, want):
    assert np.abs(got - want).max() <= 4e-3 * np.abs(want).max()


@pytest.mark.parametrize("orders", ["CC", "FF"])
def test_a_matmul_runs_through_tensor_maps(gpu, orders):
    a, b = (np.asarray(x, order=order) for x, order in zip((normal(136, 72), normal(72, 200)), orders))
    out = tk.kernel(matmul.matmul)(InterfaceArray(gpu, a), InterfaceArray(gpu, b))
    assert_close(out.array, a.astype(float) @ b)
    (launch,) = gpu.launches
    maps = [x.array for x in launch.arguments if isinstance(x, sim.TensorMap)]
    for operand in (a, b) if orders == "CC" else (a.T, b.T):
        assert any(m.__array_interface__ == operand.__array_interface__ for m in maps)


def test_attention_runs_on_strided_heads_with_more_than_48_kib(gpu):
    q, k, v = normal(3, 1, 200, 2, 64).swapaxes(2, 3)
    out = tk.kernel(attention.attention)(*map(gpu.cupy_array, (q, k, v)), causal=True)
    assert_close(out.array, attention.reference(*(x.astype(float) for x in (q, k, v)), causal=True))
    assert gpu.launches[0].shared_bytes > 48 * 1024


@pytest.mark.parametrize(
    "number, dtype",
    [
        (np.float16(3), "f2"),
        (np.float32(0.1), "f4"),
        (0.1, "f8"),
        (2**40, "i8"),
        (np.int8(-3), "i1"),
        (np.uint32(2**32 - 1), "u4"),
        (True, "?"),
    ],
)
def test_a_scalar_arrives_exactly(gpu, number, dtype):
    @tk.kernel
    def fill(out, number):
        for t in tk.grid(tk.tiles(len(out))):
            out[t] = number

    fill(InterfaceArray(gpu, out := np.zeros(5, dtype)), number)
    assert (out == number).all()


@pytest.mark.parametrize("part", [slice(0, 64), slice(1, 65), slice(None, None, -1), slice(3, None, 2)], ids=str)
def test_any_view_works(gpu, part):
    x = np.arange(70, dtype=np.float32)[part]
    np.testing.assert_array_equal(tk.kernel(doubled)(InterfaceArray(gpu, x)).array, x * 2)


def quadrupled(x):
    return doubled(doubled(x))


@pytest.mark.parametrize(("version", "overlaps"), [(12020, False), (12030, True)])
def test_a_call_s_launches_overlap_only_each_other(gpu, version, overlaps):
    gpu.version, kernel = version, tk.kernel(quadrupled)
    out = gpu.cupy_array(ones())
    for _ in range(3):
        out = kernel(out)
    assert (out.array == 64).all()
    assert [(x.stream, x.dependent) for x in gpu.launches] == [
        (CUPY_STREAMS[0], False),
        (CUPY_STREAMS[0], overlaps),
    ] * 3


def column_sums(x):
    return x.sum(0)


def test_a_split_reduction_clears_its_counters_on_the_stream_at_every_call(gpu):
    kernel, x = tk.kernel(column_sums).on("cuda", schedule={"split": 3}), gpu.cupy_array(np.ones((700, 8), np.float32))
    for _ in range(3):
        assert (kernel(x).array == 700).all()
    queued = [event for event in gpu.history if event[0] in ("memset", "launch")]
    assert queued == [("memset", CUPY_STREAMS[0]), ("launch", CUPY_STREAMS[0])] * 3


def test_an_empty_grid_launches_nothing(gpu):
    assert tk.kernel(doubled)(InterfaceArray(gpu, ones(0), data=(0, False))).shape == (0,)
    assert not gpu.launches


def test_no_grid_axis_is_held_to_65535(gpu):
    @tk.kernel
    def fill(out):
        for i, j in tk.grid(*out.shape[:2]):
            out[i, j] = 1

    gpu.simulate = False
    fill.on("cuda", schedule={"tiles": {"j": 1}})(InterfaceArray(gpu, np.zeros((2, 70_000, 512), np.int8)))
    assert gpu.launches[0].blocks == 140_000


def test_cupy_arrays_run_on_their_device_and_its_current_stream(gpu):
    kernel = tk.kernel(doubled)
    gpu.contexts.append(gpu.primary[0])
    for device in (1, 0, 1):
        out = kernel(gpu.cupy_array(ones(), device))
        assert (out.array == 2).all() and out.data.device_id == device
        assert (gpu.launches[-1].device, gpu.launches[-1].stream) == (device, CUPY_STREAMS[device])
        assert gpu.contexts == [gpu.primary[0]]
    assert [event for event in gpu.history if event[0] != "launch"] == [("load", 1), ("load", 0)]


def test_torch_tensors_give_torch_tensors_on_torchs_stream(gpu, monkeypatch):
    torch, to_gpu = require("torch"), fake_torch(gpu, monkeypatch, device=1)
    x = to_gpu(torch.arange(40, dtype=torch.bfloat16)).requires_grad_()
    out = tk.kernel(doubled)(x)
    assert type(out) is type(x) and out.dtype is torch.bfloat16 and out.tolist() == list(range(0, 80, 2))
    assert gpu.history == [("load", 1), ("launch", TORCH_STREAMS[1])]


def test_the_stream_is_looked_up_at_each_call(gpu):
    kernel = tk.kernel(add_into)
    for stream in (0x51, None, 0x52):
        kernel(*(InterfaceArray(gpu, ones(), stream=stream) for _ in range(2)))
    assert gpu.history[1:] == [("launch", 0x51), ("launch", LEGACY), ("launch", 0x52)]


def test_other_arrays_streams_are_waited_for_and_made_to_wait(gpu):
    tk.kernel(add_into)(InterfaceArray(gpu, ones(), stream=0xA), InterfaceArray(gpu, ones(), stream=0xB))
    assert gpu.history[1:] == [("wait", 0xA, 0xB), ("launch", 0xA), ("wait", 0xB, 0xA)]


def test_a_result_from_cupys_pool_is_ordered_with_cupys_stream(gpu):
    tk.kernel(doubled)(InterfaceArray(gpu, ones(), stream=0xA))
    assert gpu.history[1:] == [("wait", 0xA, CUPY_STREAMS[0]), ("launch", 0xA), ("wait", CUPY_STREAMS[0], 0xA)]


def test_dlpack_arrays_are_finished_with_when_the_call_returns(gpu):
    out, x = DLPackArray(gpu, ones(), 1), DLPackArray(gpu, ones(80)[::2], 1)
    tk.kernel(add_into)(out, x)
    assert (out.array == 2).all() and out.streams == x.streams == [LEGACY]
    assert gpu.history == [("load", 1), ("launch", LEGACY), ("synchronise", LEGACY)]


def test_a_kernel_with_no_array_argument_uses_the_current_device(gpu):
    @tk.kernel
    def count(n):
        out = tk.empty(n, tk.int64)
        for t in tk.grid(tk.tiles(n)):
            out[t] = t.index
        return out

    gpu.contexts.append(gpu.primary[1])
    out = count.on("cuda")(5)
    assert out.array.tolist() == [0, 1, 2, 3, 4] and out.data.device_id == 1


def test_a_new_thread_gets_a_context(gpu):
    kernel = tk.kernel(doubled)
    gpu.contexts.append(gpu.primary[0])
    kernel(gpu.cupy_array(ones()))
    with ThreadPoolExecutor(1) as pool:
        assert (pool.submit(kernel, gpu.cupy_array(ones())).result().array == 2).all()
        assert pool.submit(lambda: gpu.contexts).result() == []


def test_the_callers_own_context_is_kept(gpu):
    kernel = tk.kernel(doubled)
    kernel(gpu.cupy_array(ones()))
    gpu.contexts.append(gpu.handle_of(Context(0)))
    assert (kernel(gpu.cupy_array(ones())).array == 2).all()
    assert gpu.history.count(("load", 0)) == 2


@pytest.mark.parametrize("version, rows, cleared", [(13010, 8, True), (13010, 2048, False), (13020, 8, False)])
def test_the_bit_that_old_drivers_get_wrong_is_cleared(gpu, version, rows, cleared):
    gpu.version, array = version, np.zeros((rows, 64), np.float16)
    encoded = encode(gpu, array, (8, 64), 128)
    assert np.frombuffer(encoded, np.uint64)[1] == (0 if cleared else SMALL_TENSOR_BIT)


@pytest.mark.parametrize("dtype", ["bool", "int8", "int16", "int32", "uint64", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_a_tensor_map_describes_its_array(gpu, dtype, swizzle):
    array = np.zeros((3, 5, 64), getattr(tk, dtype).dtype)[:, 1:, :48]
    box = (1, 2, max(swizzle, 16) // array.itemsize)
    encoded = encode(gpu, array, box, swizzle)
    seen = gpu.objects[ctypes.c_uint64.from_buffer_copy(encoded).value]
    assert (seen.box, seen.swizzle, seen.array.shape, seen.array.strides) == (box, swizzle, array.shape, array.strides)
    assert seen.array.ctypes.data == array.ctypes.data


@pytest.mark.parametrize("capability, arch", [((8, 6), "sm_86"), ((9, 0), "sm_90a"), ((10, 0), "sm_100a")])
def test_the_architecture_is_the_devices(gpu, capability, arch):
    gpu.capability = capability
    assert device_arch(0) == arch


def test_each_device_gets_code_for_its_own_architecture(gpu, monkeypatch):
    monkeypatch.setattr(launcher, "device_arch", ["sm_75", "sm_80"].__getitem__)
    kernel = tk.kernel(doubled)
    assert kernel(gpu.cupy_array(ones(), 1)).array.tolist() == [2] * 40
    with pytest.raises(tk.BackendError, match=r"sm_75(.|\n)*sm_80, sm_86"):
        kernel(gpu.cupy_array(ones(), 0))


def test_arrays_must_share_a_device(gpu):
    for other, place in ((gpu.cupy_array(ones(), 1), "GPU 1"), (ones(), "the host")):
        with pytest.raises(tk.ArgumentError, match=f"`out` is on GPU 0, but `x` is on {place}"):
            tk.kernel(add_into)(gpu.cupy_array(ones()), other)


@pytest.mark.parametrize(
    "overrides, problem",
    [({"mask": ones()}, "masked"), ({"typestr": "<c16"}, "unsupported dtype"), ({"strides": (6,)}, "not aligned")],
)
def test_an_unusable_interface_is_refused_by_name(gpu, overrides, problem):
    with pytest.raises(tk.ArgumentError, match=problem) as caught:
        tk.kernel(doubled)(InterfaceArray(gpu, ones(), **overrides))
    assert "`x`" in caught.value.message and caught.value.hint


def test_an_address_that_is_on_no_gpu_is_refused(gpu):
    host = ones()
    with pytest.raises(tk.ArgumentError, match="`x` is on no GPU"):
        tk.kernel(doubled)(InterfaceArray(gpu, ones(), data=(host.ctypes.data, False)))


def test_a_failed_launch_names_the_kernel_and_restores_the_context(gpu):
    gpu.failures["cuLaunchKernel"] = "CUDA_ERROR_ILLEGAL_ADDRESS"
    with pytest.raises(tk.BackendError, match=r"cannot run `doubled`.*CUDA_ERROR_ILLEGAL_ADDRESS") as caught:
        tk.kernel(doubled)(gpu.cupy_array(ones()))
    assert caught.value.location.file == __file__ and "CUDA_LAUNCH_BLOCKING" in caught.value.hint
    assert gpu.contexts == []


def test_too_little_shared_memory_is_named(gpu):
    gpu.shared_bytes = 1024
    with pytest.raises(tk.BackendError, match="bytes of shared memory, and GPU 0 has 1,024"):
        tk.kernel(matmul.matmul)(gpu.cupy_array(normal(64, 64)), gpu.cupy_array(normal(64, 64)))


def test_without_a_device_the_error_names_the_simulator(gpu):
    gpu.failures["cuInit"] = "CUDA_ERROR_NO_DEVICE"
    with pytest.raises(tk.BackendError, match=r'(?s)no GPU.*CUDA_ERROR_NO_DEVICE.*\.on\("sim"\)'):
        tk.kernel(doubled)(gpu.cupy_array(ones()))


def test_without_a_driver_the_error_names_the_simulator(use_driver, tmp_path):
    use_driver(tmp_path / "absent.so")
    with pytest.raises(tk.BackendError, match=r'(?s)no GPU.*not installed.*\.on\("sim"\)'):
        tk.kernel(doubled).on("cuda")(ones())


def test_compiling_never_touches_the_driver(stub_library, tmp_path):
    """Once it is initialised, a forked child cannot use CUDA. With no handler, the stub reports each call."""
    (tmp_path / "libcuda.so.1").symlink_to(stub_library)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "TKDSL_CACHE_DIR": str(tmp_path / "cache")}
    script = (
        f"import runpy, sys; kernel = runpy.run_path({matmul.__file__!r})['matmul']; kernel.compile().cubin\n"
        "print('compiled', file=sys.stderr, flush=True); kernel.on('cuda')"
    )
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=False)
    assert done.stderr.startswith("compiled\nstub driver: cuInit\n")
