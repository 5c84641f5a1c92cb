"""`vmap`: turns a function of one item into a function of a whole batch, which is then compiled like any other.

transform     the entry point: gives whole-array math a leading axis, and puts all else in a grid over the items
uniformity    finds the values that differ between items, and the ops that have to run item by item
arrays        batching rules for whole arrays, which autodiff also applies to a grid's scalar axes
"""
