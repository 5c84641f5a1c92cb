"""SIMT execution: the `scheduler` steps the `machine`'s warpgroups, as sets of `lanes`, and watches their `progress`.

`barriers`, `copy_queues`, `wgmma_queue`, `tcgen05_queue` and `special_registers` hold the rest of the hardware's state.
"""
