"""Turns ops on tiles into fused, vectorized loop nests.

The IR passes are `gemv`, `lookup_tables`, `checks`, `packed_loads`, `padding_elimination`, `index_formulas` and
`matmul_operands`. Then `vector_axes` assigns layouts, with the help of `contiguity`, and `loop_fusion` and `unrolling`
form the nests. `epilogues` finds those that can run inside a matmul.
"""
