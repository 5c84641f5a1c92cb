"""Warp specialization. `channels` chooses the loads to prefetch into ring buffers, `roles` splits a block's program
into producer and consumer warps, and `pingpong` makes the consumer warpgroups alternate on the tensor cores.

`subtiles` lets a load share another's tile, and `gather_indices` hoists a producer's index arithmetic. The producer's
spare warps run the `operand_transforms`, or serve as the `adding_warp`.
"""
