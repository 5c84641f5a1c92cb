"""`tcgen05`: one thread issues the MMAs, whose accumulators live in tensor memory.

Four analyses serve both the cost model and the passes. `accumulators` finds the values that stay in tensor memory,
`slices` those that are read a few columns at a time, `placement` gives them and the operands their space, and
`access_layouts` says which thread gets which element.

`handovers` then writes one sequential program in which slots change hands, `issuing_warp` splits that into two roles,
`lookahead` pipelines the issuer's loops, and `pairs` lets two blocks share each MMA. `encoded_operands` feeds
the sparse and block-scaled MMAs. `turns` has the issuer serve each warpgroup in turn, and `rescaling_warps` moves
the rescaling of a running sum to a role of its own. `early_reductions` shortens the lives of tiles in registers.
`operand_channels` carries the operands that the consumers compute to the issuer.
"""
