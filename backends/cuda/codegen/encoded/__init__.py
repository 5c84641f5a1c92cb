"""Prints the MMAs whose operands are encoded.

extras      reads metadata and scales from their tiles in shared memory
sparse      `mma.sp` and `wgmma.mma_async.sp`
scaled      `mma.sync` with block scaling
"""
