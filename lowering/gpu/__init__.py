"""The GPU compiler: from tile loops to the scheduled IR that `backends/cuda` prints. `passes` gives the order.

`scheduler/` chooses a `Schedule` for a machine in `targets`, and the passes apply it. `mma/` maps matmuls to tensor
cores, `warp_specialization/` splits producers from consumers, `pipelining/` overlaps loads and MMAs, `layouts/` assigns
elements to threads, `memory/` handles global and shared memory, and `peepholes/` trims the work beside the MMAs.
`tensor_memory/` moves accumulators there, and their MMAs to a role of their own. `encodings/` finds sparse and
block-scaled operands, and `streaming/` serves the loops without matmuls.

`rasterization` builds the tile scheduler, using the analysis in `tile_reuse`. `equal_lengths` and `host_scalars`
specialise and hoist work on the host's side, and `outlining` lets each grid be lowered alone. Blocks work together
through `split_k`, `cluster_reduction`, `ordered_adds` and, in a scan, `look_back`. `dependent_launch` overlaps a call's
launches, and `radix_selection` shortens a sort of which only the start is used.
"""
