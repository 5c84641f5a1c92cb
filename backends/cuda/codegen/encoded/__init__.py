"""Prints the MMAs whose operands are encoded.

extras         reads metadata and scales from their tiles in shared memory
sparse         `mma.sp` and `wgmma.mma_async.sp`
scaled         `mma.sync` with block scaling
tensor_memory  both kinds of `tcgen05.mma`, and the copies of their metadata and scales
"""
