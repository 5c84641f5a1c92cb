"""Launches kernels from Python. `plan` says what each launch takes, and `launcher` runs it through `driver`.

`replay` packs the parameters once for repeated calls, `tensor_maps` encodes TMA descriptors, `array_libraries` finds
the streams and allocators of torch and CuPy, and `devices` describes the GPU to the scheduler. `batches` runs many
calls in one launch, and `graphs` a sequence of calls as one CUDA graph, through `graph_api`.
"""
