"""A GPU, and the simulator that stands in for it in a rehearsal."""

import statistics
import time

import demo
import numpy as np

_FLUSH_BYTES = 256 << 20  # several times any L2 cache
_FLUSH_SECONDS = 50e-6  # at the least


class Gpu:
    is_real = True

    def __init__(self):
        import cupy

        self.cupy = cupy

    def describe(self):
        runtime = self.cupy.cuda.runtime
        properties = runtime.getDeviceProperties(runtime.getDevice())
        return {"device": properties["name"].decode(), "driver": runtime.driverGetVersion()}

    def put(self, array):
        return demo.to_gpu(array)

    def fetch(self, array):
        return demo.to_host(array)

    def time(self, function):
        """Microseconds for one call: the median on the GPU, from a cold L2 cache, and the least on the host."""
        cuda = self.cupy.cuda
        scratch, finish = cuda.alloc(_FLUSH_BYTES), cuda.runtime.deviceSynchronize
        host, whole = [], []
        for _ in range(3):
            finish()
            start = time.perf_counter()
            function()
            host.append(time.perf_counter() - start)
            finish()
            whole.append(time.perf_counter() - start)
        # The GPU is kept busy flushing until the host has queued the call, so that host time is not measured.
        flushes = 1 + min(int(2 * min(host) / _FLUSH_SECONDS), 100)
        events = [(cuda.Event(), cuda.Event()) for _ in range(max(3, min(30, int(0.2 / min(whole)))))]
        for before, after in events:
            for _ in range(flushes):
                scratch.memset_async(0, _FLUSH_BYTES)
            before.record()
            function()
            after.record()
        finish()
        milliseconds = statistics.median(cuda.get_elapsed_time(*pair) for pair in events)
        return {"microseconds": 1e3 * milliseconds, "host_microseconds": 1e6 * min(host)}


class Simulator:
    is_real = False

    def describe(self):
        return {"device": "simulator"}

    def put(self, array):
        return np.array(array)

    def fetch(self, array):
        return array if isinstance(array, np.ndarray) else array.detach().numpy()

    def time(self, function):
        """The simulator's speed says nothing of a GPU's."""
        return {}


def open_device(backend):
    return {"cuda": Gpu, "sim": Simulator}[backend]()
