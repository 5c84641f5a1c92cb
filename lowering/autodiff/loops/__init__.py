"""Reverse mode through loops, grids and branches. The backward function runs the program again, and then reverses it.

untiling           turns the loops whose tiling cannot matter into whole-array math, which needs none of the rest
separability       proves that a pinned tile size cannot matter
stepped_scans      the opposite, for a scan whose states are too large to store: it becomes a loop
normalization      brings the remaining loops into the form that is reversed
overlap            dependence tests: whether two accesses can touch the same element
tapes              the memory that keeps states and overwritten loads, and the replay of a body from it
checkpointing      chooses which states of a loop are kept, and which are recomputed
partial_sums       chooses how the iterations of a grid add up the cotangent of what they all read
distribution       takes all but the recurrence out of a reversed loop, where that gains
reverse_regions    the VJPs of `for`, `grid` and `if`, and of the accesses in them
statistics         stores the row statistics that a forward pass would have saved
exact_sums         makes atomic sums independent of their order
register_pressure  reorders a reversed body so that fewer tiles are live at once
costs              the estimates behind these choices
"""
