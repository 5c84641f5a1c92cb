"""Rewrites control flow and very large matmuls, so that each block can be fused by itself.

stages              marks the values that butterflies and iterated stencils read at several index patterns
block_shapes        works out what a tile must hold whole for those
wide_heads          finds the outer axes of chained matmuls, which tiles may hold though they are wide
strip_mining        computes a matmul that is too large to store in strips
separable_work      finds the ops around that matmul which can work on the same strips
atomics             tiles the atomics that return the old values, since they must run once
control_flow        passes loop-carried arrays through memory, and calls the next one and `sorting`
grid_collapsing     collapses nested grids into one launch, and distributes ranges whose bounds are loaded
"""
