"""Passes that turn arithmetic on arrays into narrower or more regular loads and stores.

interleaved_stores  joins strided stores into a contiguous one
one_hot_gathers     loads the element that a one-hot sum selects
slice_pushdown      moves slices up to their loads
index_narrowing     computes indices in 32 bits
"""
