"""The passes that do not depend on the target.

simplify, dce                       constant folding, CSE, LICM and dead-code elimination
complex_numbers, gradient_stops     remove complex numbers, and the ops that only steer differentiation
tf32x3                              writes a 3xTF32 matmul as three tf32 ones
interleaved_stores, one_hot_gathers join strided stores, and load the element that a one-hot sum selects
print_expansion, slice_pushdown     lower `print` to scalars, and move slices up to their loads
corrected_two_pass, ordered_sums    keep means accurate, and find the sums whose order must be fixed
running_products, length_masks      keep `prod` in range, and keep data past a length mask out of the results
row_scales, matmul_epilogues        keep row-scaled matmuls on tensor cores, and fold the scales that follow a matmul
batching, small_iterations          run many iterations of a grid in one tile, as `vmap` does
loop_chunks, axis_cutting           cut a loop, or an axis that is held whole, into parts for several workers
carried_scans                       finds the scans that a loop carries from tile to tile
whole_axes, tiling                  bound the untiled axes, and give every tile a static shape
masks, loop_splitting               fold padding masks into loads, and peel the masked iterations off a loop
tile_skipping                       makes a loop visit only the tiles that a mask from data leaves visible
accumulator_fusion, contraction     fuse additions into matmuls and into FMAs
index_narrowing                     computes indices in 32 bits
sinking                             the base class of passes that move an op later
"""
