"""Chooses each grid's `Schedule`. `fallback` is the entry point: it lowers the best one, and retries if that fails.

`search` descends over the tile sizes and partitions of `search_space`, and `options` fills in the other decisions.
It remembers its rankings by the grid's structure, so equal launches are searched once.
`cost_model` prices a schedule from `op_costs` and `dram_traffic`: with MMAs by a `timeline` of each loop's `phases`,
and without them by `occupancy_model`. `footprint` counts its registers and shared memory, from `tiled_grid`,
`tile_shapes` and `liveness`.
`grid_analysis` and `mma_orientation` hold the facts that no schedule changes, and `extents` the sizes.
`class_ranking` judges schedules across a size class, and `alternatives` adds kernels for the sizes that one misses.
`tensor_memory_model` and `tensor_memory_costs` price `tcgen05`, and `softmax_costs` the choices for an online softmax.
`splitting` and `cluster_search` share a reduction among blocks.
"""
