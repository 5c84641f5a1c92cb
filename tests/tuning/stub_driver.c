// The launcher's stand-in for libcuda, with the calls that only tuning and `tkdsl doctor` make.
#include "../launcher/stub_driver.c"

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t n, CUstream stream) FORWARD(to, from, n, W stream)
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t n) FORWARD(W to, from, n)
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t n, CUstream stream) FORWARD(to, byte, n, W stream)
CUresult cuDeviceGetCount(int *count) FORWARD(W count)
CUresult cuStreamCreate(CUstream *stream, unsigned flags) FORWARD(W stream, flags)
CUresult cuStreamDestroy(CUstream stream) FORWARD(W stream)
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) FORWARD(W stream, mode)
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) FORWARD(W stream, W graph)
CUresult cuGraphUpload(CUgraphExec graph, CUstream stream) FORWARD(W graph, W stream)

// Every driver has the first version of this; the header now renames it to a second, with the same parameters.
#undef cuEventElapsedTime
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent stop) FORWARD(W milliseconds, W start, W stop)
