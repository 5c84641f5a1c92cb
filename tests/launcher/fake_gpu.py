"""Two GPUs behind the stub driver. Their memory is the host's, and the simulator runs their kernels.

Nothing is taken from the launch plan: arguments are decoded from the bytes that the driver is given, by the PTX's own
parameter list. What a real driver would refuse fails an assertion here.
"""

import ctypes
import inspect
import itertools
import math
import re
import threading
from collections import defaultdict
from ctypes import c_char_p, c_int, c_uint32, c_uint64
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np

import tkdsl as tk
from tkdsl.backends import sim

DTYPES = ("uint8", "uint16", "uint32", "uint64", "int32", "int64", "float16", "float32", "float64", "bfloat16")
ERRORS = (
    "CUDA_ERROR_NO_DEVICE",
    "CUDA_ERROR_INVALID_VALUE",
    "CUDA_ERROR_ILLEGAL_ADDRESS",
    "CUDA_ERROR_NO_BINARY_FOR_GPU",
)
SMALL_TENSOR_BIT = 1 << 21
_PARAMETER = re.compile(r"\.param (?:\.align \d+ )?\.([a-z])(\d+) [^,\[]*(?:\[(\d+)\])?")


@dataclass(eq=False)
class Context:
    device: int


@dataclass
class Function:
    context: Context
    binary: object
    entry: str
    most_shared_bytes: int = 48 * 1024


@dataclass
class Launched:
    device: int
    stream: int
    blocks: int
    shared_bytes: int
    arguments: list
    dependent: bool


@dataclass
class GraphNode:
    """`run` takes a stream, and whether the node may start before the one that it comes `after` has ended."""

    run: object
    after: list
    dependent: bool = False


class FakeGpu:
    def __init__(self, library):
        self.library = library
        self.capability, self.shared_bytes, self.version = (9, 0), 227 * 1024, 13000
        self.name, self.multiprocessors, self.l2_bytes = b"Fake H100", 132, 50 << 20
        self.memory_kilohertz, self.memory_bus_bits = 2_619_000, 5120
        self.gpcs = (18, 18, 16, 16, 16, 16, 16, 16)  # the SMs of each
        self.capture_modes = {}  # by thread
        self.capturing = set()  # streams
        self.failures = {}  # an error's name, by the function that is to give it
        self.simulate = True
        self.streams = defaultdict(sim.Stream)
        self.binaries = []  # all that might be loaded
        self.memory = {}  # (array, device), by the address of its first element
        self.objects = {}  # by handle
        self.handles = itertools.count(0x7F00_0000_0000)  # too wide for an int, as real ones are
        self.primary = [self.handle_of(Context(device)) for device in range(2)]
        self.threads = {}  # each one's stack of contexts
        self.launches, self.history, self.faults = [], [], []
        self.names = {self.constant(name): ctypes.create_string_buffer(name.encode()) for name in ERRORS}
        self.callback = ctypes.CFUNCTYPE(c_int, c_char_p, ctypes.POINTER(c_uint64))(self._dispatch)

    def constant(self, name):
        return c_int.in_dll(self.library, f"value_of_{name}").value

    def handle_of(self, item):
        self.objects[handle := next(self.handles)] = item
        return handle

    def hold(self, array, device=0):
        """Count a host array as the device's memory."""
        self.memory[array.ctypes.data] = array, device
        return array

    @property
    def contexts(self):
        return self.threads.setdefault(threading.current_thread(), [])

    @property
    def context(self):
        assert self.contexts, "the thread has no context"
        return self.objects[self.contexts[-1]]

    def _dispatch(self, name, words):
        name = name.decode().removesuffix("_v2")
        if name in self.failures:
            return self.constant(self.failures[name])
        try:
            method = getattr(self, name)
            return method(*words[: len(inspect.signature(method).parameters)]) or 0
        except BaseException as fault:  # it cannot pass through C
            self.faults.append(fault)
            return self.constant("CUDA_ERROR_INVALID_VALUE")

    def cuInit(self, flags):
        assert flags == 0

    def cuGetErrorName(self, status, name):
        c_uint64.from_address(name).value = ctypes.addressof(self.names[status])

    def cuDriverGetVersion(self, version):
        c_int.from_address(version).value = self.version

    def cuDeviceGet(self, device, ordinal):
        c_int.from_address(device).value = range(len(self.primary))[ordinal]

    def cuDeviceGetAttribute(self, value, which, device):
        known = {
            "COMPUTE_CAPABILITY_MAJOR": self.capability[0],
            "COMPUTE_CAPABILITY_MINOR": self.capability[1],
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": self.shared_bytes,
            "MULTIPROCESSOR_COUNT": self.multiprocessors,
            "MEMORY_CLOCK_RATE": self.memory_kilohertz,
            "GLOBAL_MEMORY_BUS_WIDTH": self.memory_bus_bits,
            "L2_CACHE_SIZE": self.l2_bytes,
        }
        (name,) = (name for name in known if self.constant(f"CU_DEVICE_ATTRIBUTE_{name}") == which)
        c_int.from_address(value).value = known[name]

    def cuDeviceGetName(self, name, length, device):
        ctypes.memmove(name, self.name + b"\0", min(length, len(self.name) + 1))

    @property
    def capture_mode(self):
        return self.capture_modes.get(threading.current_thread(), self.constant("CU_STREAM_CAPTURE_MODE_GLOBAL"))

    def cuThreadExchangeStreamCaptureMode(self, mode):
        mode = c_int.from_address(mode)
        self.capture_modes[threading.current_thread()], mode.value = mode.value, self.capture_mode

    def cuOccupancyMaxActiveClusters(self, count, function, blocks, threads, shared_bytes, stream, attributes):
        function = self.objects[function]
        size = int(re.search(r"\.reqnctapercluster (\d+)", function.binary.ptx)[1])
        assert blocks % size == 0 and 0 < threads <= 1024 and not (stream or attributes)
        assert self.shared_bytes / 2 < shared_bytes <= function.most_shared_bytes, "blocks would share an SM"
        c_int.from_address(count).value = sum(gpc // size for gpc in self.gpcs)

    def cuDevicePrimaryCtxRetain(self, context, device):
        c_uint64.from_address(context).value = self.primary[device]

    def cuCtxGetCurrent(self, context):
        c_uint64.from_address(context).value = self.contexts[-1] if self.contexts else 0

    def cuCtxGetDevice(self, device):
        c_int.from_address(device).value = self.context.device

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def cuCtxPopCurrent(self, context):
        c_uint64.from_address(context).value = self.contexts.pop()

    def cuPointerGetAttribute(self, value, which, pointer):
        assert which == self.constant("CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL")
        if pointer not in self.memory:
            return self.constant("CUDA_ERROR_INVALID_VALUE")
        c_int.from_address(value).value = self.memory[pointer][1]
        return 0

    def cuModuleLoadData(self, module, image):
        assert self.capture_mode == self.constant("CU_STREAM_CAPTURE_MODE_RELAXED"), "it might spoil a capture"
        header = ctypes.string_at(image, 64)
        if header.startswith(b"\x7fELF"):
            alike = (binary for binary in self.binaries if binary.cubin.startswith(header))
            binary = next(binary for binary in alike if ctypes.string_at(image, len(binary.cubin)) == binary.cubin)
            if int(re.search(r"\.target sm_(\d+)", binary.ptx)[1]) // 10 != self.capability[0]:
                return self.constant("CUDA_ERROR_NO_BINARY_FOR_GPU")
        else:
            ptx = ctypes.string_at(image).decode()
            binary = SimpleNamespace(ptx=ptx, usage=re.findall(r"\.entry (\w+)", ptx))
        self.history.append(("load", self.context.device))
        c_uint64.from_address(module).value = self.handle_of((self.context, binary))
        return 0

    def cuModuleGetFunction(self, function, module, name):
        found = Function(*self.objects[module], ctypes.string_at(name).decode())
        assert found.entry in found.binary.usage
        c_uint64.from_address(function).value = self.handle_of(found)

    def cuFuncSetAttribute(self, function, which, value):
        assert which == self.constant("CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES") and value <= self.shared_bytes
        self.objects[function].most_shared_bytes = value

    def cuEventCreate(self, event, flags):
        assert self.context and flags == self.constant("CU_EVENT_DISABLE_TIMING")
        c_uint64.from_address(event).value = self.handle_of(SimpleNamespace())

    def cuEventRecord(self, event, stream):
        self.objects[event].stream = stream

    def cuStreamWaitEvent(self, stream, event, flags):
        self.history.append(("wait", stream, self.objects[event].stream))

    def cuEventDestroy(self, event):
        del self.objects[event].stream

    def cuMemsetD32Async(self, address, value, count, stream):
        assert self._device_at(address) == self.context.device and 0 < 4 * count <= self._array_at(address).nbytes
        (c_uint32 * count).from_address(address)[:] = [value] * count
        self.history.append(("memset", stream))

    def cuStreamSynchronize(self, stream):
        self.history.append(("synchronise", stream))

    def cuTensorMapEncodeTiled(
        self, out, type, rank, address, sizes, strides, box, steps, interleave, swizzle, _, fill
    ):
        assert self.context and out % 128 == 0 and list((c_uint32 * rank).from_address(steps)) == [1] * rank
        assert interleave == self.constant("CU_TENSOR_MAP_INTERLEAVE_NONE")
        assert fill == self.constant("CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE")
        (name,) = (name for name in DTYPES if self.constant(f"CU_TENSOR_MAP_DATA_TYPE_{name.upper()}") == type)
        (width,) = (
            w for w in (0, 32, 64, 128) if self.constant(f"CU_TENSOR_MAP_SWIZZLE_{f'{w}B' if w else 'NONE'}") == swizzle
        )
        dtype = getattr(tk, name).dtype
        layout = {
            "data": (address, False),
            "typestr": f"<u{dtype.itemsize}",
            "shape": tuple((c_uint64 * rank).from_address(sizes))[::-1],
            "strides": (dtype.itemsize, *(c_uint64 * (rank - 1)).from_address(strides))[::-1],
        }
        array = np.asarray(SimpleNamespace(__array_interface__=layout)).view(dtype)
        tensor = sim.TensorMap(array, tuple((c_uint32 * rank).from_address(box))[::-1], width)
        (c_uint64 * 16).from_address(out)[:] = [self.handle_of(tensor), SMALL_TENSOR_BIT, *range(2, 16)]

    def cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared_bytes, stream, parameters, extra):
        self.start(function, (gx, gy, gz), (bx, by, bz), shared_bytes, stream, parameters, False)
        assert not extra

    def cuLaunchKernelEx(self, function, gx, gy, gz, bx, by, bz, shared_bytes, stream, parameters, extra, is_dependent):
        assert is_dependent and not extra and self.capability[0] >= 9 and self.version >= 12030
        self.start(function, (gx, gy, gz), (bx, by, bz), shared_bytes, stream, parameters, True)

    def cuStreamIsCapturing(self, stream, status):
        c_int.from_address(status).value = stream in self.capturing

    def cuGraphCreate(self, graph, flags):
        assert flags == 0
        c_uint64.from_address(graph).value = self.handle_of({})

    def _add_node(self, node, graph, after, count, run):
        handle = c_uint64.from_address(node).value = next(self.handles)
        self.objects[graph][handle] = GraphNode(run, list((c_uint64 * count).from_address(after)) if count else [])

    def cuGraphAddKernelNode(
        self, node, graph, after, count, function, blocks, threads, shared_bytes, parameters, rest
    ):
        assert not rest
        run = self._bound(function, (blocks, 1, 1), (threads, 1, 1), shared_bytes, parameters)
        self._add_node(node, graph, after, count, run)

    def cuGraphAddMemsetNode(self, node, graph, after, count, address, value, element_bytes, width, height, context):
        assert (element_bytes, height) == (4, 1) and self.objects[context] is self.context
        self._add_node(node, graph, after, count, lambda on, _: self.cuMemsetD32Async(address, value, width, on))

    def cuGraphAddDependencies(self, graph, first, then, count, is_programmatic):
        assert count == 1 and is_programmatic and self.capability[0] >= 9 and self.version >= 12030
        self.objects[graph][then].after.append(first)
        self.objects[graph][then].dependent = True

    def cuGraphInstantiateWithFlags(self, instance, graph, flags):
        nodes = self.objects[graph]
        assert [node.after for node in nodes.values()] == [[], *([handle] for handle in list(nodes)[:-1])]
        c_uint64.from_address(instance).value = self.handle_of({key: replace(node) for key, node in nodes.items()})
        self.history.append(("instantiate", len(nodes)))

    def cuGraphExecKernelNodeSetParams(self, instance, node, function, blocks, threads, shared, parameters, rest):
        assert not rest
        run = self._bound(function, (blocks, 1, 1), (threads, 1, 1), shared, parameters)
        self.objects[instance][node].run = run
        self.history.append(("update", node))

    def cuGraphLaunch(self, instance, stream):
        assert stream not in self.capturing, "a graph cannot be launched into a capture"
        before = len(self.history)
        for node in self.objects[instance].values():
            node.run(stream, node.dependent)
        self.history[before:] = [("replay", stream)]

    def cuGraphDestroy(self, graph):
        self.objects.pop(graph, None)  # The garbage collector may find it during a later test.

    cuGraphExecDestroy = cuGraphDestroy

    def start(self, function, grid, block, shared_bytes, stream, parameters, dependent):
        self._bound(function, grid, block, shared_bytes, parameters)(stream, dependent)

    def _bound(self, function, grid, block, shared_bytes, parameters):
        """A launch, with a copy of its arguments."""
        function = self.objects[function]
        assert function.context is self.context and shared_bytes <= function.most_shared_bytes
        ptx = function.binary.ptx
        declared = _PARAMETER.findall(re.search(rf"\.entry {function.entry}\((.*?)\)", ptx, re.DOTALL)[1])
        addresses = (c_uint64 * len(declared)).from_address(parameters)
        arguments = [self._argument(address, *declaration) for address, declaration in zip(addresses, declared)]

        def run(stream, dependent):
            blocks = math.prod(grid)
            self.launches.append(Launched(self.context.device, stream, blocks, shared_bytes, arguments, dependent))
            self.history.append(("launch", stream))
            if self.simulate:
                order = {"stream": self.streams[stream], "dependent": dependent}
                sim.launch(ptx, function.entry, grid, block, arguments, shared_bytes, **order)

        return run

    def _device_at(self, address):
        spans = ((start, x.nbytes, device) for start, (x, device) in self.memory.items())
        return next(device for start, nbytes, device in spans if 0 <= address - start < nbytes)

    def _array_at(self, address):
        """The array that starts there, or else the rest of the vector that holds it."""
        if address in self.memory:
            return self.memory[address][0]
        vectors = ((address - start, x) for start, (x, _) in self.memory.items() if x.ndim == 1)
        return next((x[offset // x.itemsize :] for offset, x in vectors if 0 < offset < x.nbytes), None)

    def _argument(self, address, kind, bits, count):
        width = int(bits) // 8 * int(count or 1)
        if width == 128:
            handle, _, *rest = (c_uint64 * 16).from_address(address)
            assert rest == list(range(2, 16))
            return self.objects[handle]
        if width > 8:
            contents = ctypes.string_at(address, width)
            words = enumerate(np.frombuffer(contents, np.uint64, width // 8).tolist())
            return sim.Struct(
                contents, {8 * i: x for i, word in words if word and (x := self._array_at(word)) is not None}
            )
        (number,) = np.frombuffer(ctypes.string_at(address, width), f"{'f' if kind == 'f' else 'u'}{width}")
        if kind == "f" or (array := self._array_at(int(number))) is None:
            return number
        device = self.memory[int(number)][1] if int(number) in self.memory else self._device_at(int(number))
        assert device == self.context.device, "the pointer is to another GPU's memory"
        return array
