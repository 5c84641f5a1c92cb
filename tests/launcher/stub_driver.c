// A stand-in for libcuda that hands each call to Python.
// It includes NVIDIA's own header, so the compiler holds these names and parameters to the real ones.
#include <cuda.h>
#include <stdio.h>
#include <string.h>

typedef unsigned long long word;
int (*handler)(const char *function, const word *arguments);

static CUresult forward(const char *function, const word *arguments) {
  if (handler) return handler(function, arguments);
  fprintf(stderr, "stub driver: %s\n", function);
  return CUDA_ERROR_NO_DEVICE;
}

// A handler for timing the launcher: an H100 that has a current context, and does nothing.
int idle(const char *function, const word *arguments) {
  if (!strcmp(function, "cuCtxGetCurrent")) *(word *)arguments[0] = 1;
  if (!strcmp(function, "cuDriverGetVersion")) *(int *)arguments[0] = CUDA_VERSION;
  if (!strcmp(function, "cuDeviceGetAttribute"))
    *(int *)arguments[0] = arguments[1] == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9
                           : arguments[1] == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? 0
                           : arguments[1] == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT     ? 132
                                                                                          : 227 * 1024;
  return CUDA_SUCCESS;
}

#define W (word)
#define FORWARD(...) { return forward(__func__, (word[]){__VA_ARGS__}); }

CUresult cuInit(unsigned flags) FORWARD(flags)
CUresult cuGetErrorName(CUresult status, const char **name) FORWARD(status, W name)
CUresult cuDriverGetVersion(int *version) FORWARD(W version)
CUresult cuDeviceGet(CUdevice *device, int ordinal) FORWARD(W device, ordinal)
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) FORWARD(W value, which, device)
CUresult cuDeviceGetName(char *name, int length, CUdevice device) FORWARD(W name, length, device)
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) FORWARD(W context, device)
CUresult cuCtxGetCurrent(CUcontext *context) FORWARD(W context)
CUresult cuCtxGetDevice(CUdevice *device) FORWARD(W device)
CUresult cuCtxPushCurrent(CUcontext context) FORWARD(W context)
CUresult cuCtxPopCurrent(CUcontext *context) FORWARD(W context)
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr at) FORWARD(W value, which, at)
CUresult cuModuleLoadData(CUmodule *module, const void *image) FORWARD(W module, W image)
CUresult cuModuleGetFunction(CUfunction *found, CUmodule module, const char *name) FORWARD(W found, W module, W name)
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) FORWARD(W function, which, value)
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) FORWARD(W mode)
CUresult cuOccupancyMaxActiveClusters(int *count, CUfunction function, const CUlaunchConfig *c)
    FORWARD(W count, W function, c->gridDimX * c->gridDimY * c->gridDimZ, c->blockDimX * c->blockDimY * c->blockDimZ,
            c->sharedMemBytes, W c->hStream, c->numAttrs)
CUresult cuEventCreate(CUevent *event, unsigned flags) FORWARD(W event, flags)
CUresult cuEventRecord(CUevent event, CUstream stream) FORWARD(W event, W stream)
CUresult cuEventDestroy(CUevent event) FORWARD(W event)
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) FORWARD(W stream, W event, flags)
CUresult cuMemsetD32Async(CUdeviceptr at, unsigned value, size_t count, CUstream stream) FORWARD(at, value, count, W stream)
CUresult cuStreamSynchronize(CUstream stream) FORWARD(W stream)

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream stream, void **parameters, void **extra)
    FORWARD(W function, gx, gy, gz, bx, by, bz, shared, W stream, W parameters, W extra)

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **parameters, void **extra)
    FORWARD(W function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ,
            c->sharedMemBytes, W c->hStream, W parameters, W extra,
            c->numAttrs == 1 && c->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                c->attrs->value.programmaticStreamSerializationAllowed == 1)

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) FORWARD(W stream, W status)
CUresult cuGraphCreate(CUgraph *graph, unsigned flags) FORWARD(W graph, flags)
CUresult cuGraphDestroy(CUgraph graph) FORWARD(W graph)
CUresult cuGraphExecDestroy(CUgraphExec instance) FORWARD(W instance)
CUresult cuGraphLaunch(CUgraphExec instance, CUstream stream) FORWARD(W instance, W stream)
CUresult cuGraphInstantiateWithFlags(CUgraphExec *instance, CUgraph graph, word flags) FORWARD(W instance, W graph, flags)

#define KERNEL(k) \
  W k->func, k->gridDimX * k->gridDimY * k->gridDimZ, k->blockDimX * k->blockDimY * k->blockDimZ, k->sharedMemBytes, \
      W k->kernelParams, W k->extra | W k->kern | W k->ctx

CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS *k) FORWARD(W node, W graph, W after, count, KERNEL(k))
CUresult cuGraphExecKernelNodeSetParams(CUgraphExec instance, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *k)
    FORWARD(W instance, W node, KERNEL(k))
CUresult cuGraphAddMemsetNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count,
                              const CUDA_MEMSET_NODE_PARAMS *m, CUcontext context)
    FORWARD(W node, W graph, W after, count, m->dst, m->value, m->elementSize, m->width, m->height, W context)
CUresult cuGraphAddDependencies(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to,
                                const CUgraphEdgeData *edge, size_t count)
    FORWARD(W graph, W *from, W *to, count,
            edge->type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC && !edge->to_port &&
                edge->from_port == CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC)

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill)
    FORWARD(W map, type, rank, W address, W sizes, W strides, W box, W steps, interleave, swizzle, promotion, fill)

// The header's own values, so that the fake does not share the launcher's numbers.
#define EXPORT(name) const int value_of_##name = name;
EXPORT(CUDA_ERROR_NO_DEVICE)
EXPORT(CUDA_ERROR_INVALID_VALUE)
EXPORT(CUDA_ERROR_NO_BINARY_FOR_GPU)
EXPORT(CUDA_ERROR_ILLEGAL_ADDRESS)
EXPORT(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
EXPORT(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
EXPORT(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
EXPORT(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
EXPORT(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)
EXPORT(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)
EXPORT(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)
EXPORT(CU_STREAM_CAPTURE_MODE_GLOBAL)
EXPORT(CU_STREAM_CAPTURE_MODE_RELAXED)
EXPORT(CU_STREAM_NON_BLOCKING)
EXPORT(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
EXPORT(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
EXPORT(CU_EVENT_DISABLE_TIMING)
EXPORT(CU_TENSOR_MAP_DATA_TYPE_UINT8)
EXPORT(CU_TENSOR_MAP_DATA_TYPE_UINT16)
EXPORT(CU_TENSOR_MAP_DATA_TYPE_UINT32)
EXPORT(CU_TENSOR_MAP_DATA_TYPE_UINT64)
EXPORT(CU_TENSOR_MAP_DATA_TYPE_INT32)
EXPORT(CU_TENSOR_MAP_DATA_TYPE_INT64)
EXPORT(CU_TENSOR_MAP_DATA_TYPE_FLOAT16)
EXPORT(CU_TENSOR_MAP_DATA_TYPE_FLOAT32)
EXPORT(CU_TENSOR_MAP_DATA_TYPE_FLOAT64)
EXPORT(CU_TENSOR_MAP_DATA_TYPE_BFLOAT16)
EXPORT(CU_TENSOR_MAP_INTERLEAVE_NONE)
EXPORT(CU_TENSOR_MAP_SWIZZLE_NONE)
EXPORT(CU_TENSOR_MAP_SWIZZLE_32B)
EXPORT(CU_TENSOR_MAP_SWIZZLE_64B)
EXPORT(CU_TENSOR_MAP_SWIZZLE_128B)
EXPORT(CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)
