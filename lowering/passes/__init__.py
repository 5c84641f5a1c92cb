"""The passes that do not depend on the target.

simplify, dce                       constant folding, CSE, LICM and dead-code elimination
complex_numbers, gradient_stops     remove complex numbers, and the ops that only steer differentiation
print_expansion                     lowers `print` to scalars
whole_axes, tiling                  bound the untiled axes, and give every tile a static shape
masks, loop_splitting               fold padding masks into loads, and peel the masked iterations off a loop
tile_skipping                       makes a loop visit only the tiles that a mask from data leaves visible
sinking                             the base class of passes that move an op later
accesses/                           narrower and more regular loads and stores
matmuls/                            the arithmetic around a matmul
numerics/                           rounding, accuracy and range
parallelism/                        dividing work among lanes, blocks or cores
"""
