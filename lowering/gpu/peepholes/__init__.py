"""Peephole rewrites that trim the scalar work beside the MMAs, most of them for online softmax.

`exponent_folding` fuses the scale into `ex2`, `lane_sums` sinks warp shuffles out of loops, and `lazy_rescaling` skips
rescaling the accumulator by 1. `softmax_loops` finds the loops that `anchor_slack` and `polynomial_exponentials`
change. `paired_floats` uses `.f32x2` instructions, and `combined_scales` serves block-scaled matmuls.
"""
