"""Latency hiding. `cp_async_pipeline` prefetches tiles on GPUs without TMA, and `software_pipelining` overlaps a loop's
MMAs with its other work. `waits` places MMA waits and slot releases, and `mma_overlap` delays those waits.
`matmul_order` orders the matmuls of a loop that adds a tile to memory.
"""
