"""Global memory: `accesses` (queries), `contiguity` (vectorized gathers), `packed_loads` (sub-byte types), `tma_store`.
`strided_loads` and `paged_loads` turn gathers into plain loads.

Shared memory: `shared_allocation` assigns the offsets, and `barrier_insertion` orders the accesses. `held_rows` and
`held_slices` keep there what would be loaded again.
"""
