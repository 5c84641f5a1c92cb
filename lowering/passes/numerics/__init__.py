"""Passes that decide how floats are rounded, and keep results accurate and in range.

contraction         fuses multiplications and additions into FMAs
corrected_two_pass  keeps means accurate
length_masks        keeps data past a length mask out of the results
ordered_sums        finds the sums whose order must be fixed
running_products    keeps `prod` and `cumprod` in range
"""
