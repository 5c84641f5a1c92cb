"""Prints the scheduled IR as per-thread CUDA C. `printer` prints a kernel and its control flow, through `emitter`.

`memory/` prints the ops that move data, and `encoded/` the sparse and block-scaled MMAs. The others are printed by
`matmuls`, `tcgen05`, `block_scaling`, `reductions`, `scans`, `sorting`, `online_softmax`, `division`, `counters`,
`tile_scheduler`, `dependent_launch`, `checks` and `prints`. `batches` lets one kernel serve many calls. Text is from
`scalars`, `index_expressions`, `names` and `lines`. `prelude` adds the PTX wrappers that a kernel uses.
"""
