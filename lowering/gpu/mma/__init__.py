"""How matmuls map to tensor cores. `instructions` describes `mma.sync`, `wgmma` and `tcgen05`, `legalization` rewrites
the matmuls that those cannot take, and `partition` divides each matmul among a block's warpgroups.
`permuted_operands` reorders an operand to suit the registers that hold it.
"""
