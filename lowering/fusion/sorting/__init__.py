"""Lowers `topk`, of which `tk.sort` and `tk.argsort` are cases, to the sorting of integer words in a tile.

keys        turns numbers into unsigned keys that are ordered as they are, and back
tile_costs  prices the sorting of one tile
costs       chooses a method for each `topk`
methods     writes that method as array ops and `sort`s, which fuse like any others
radix       sorts the rows that no tile can hold, through memory
streaming   carries the best k through a loop, so that its input is never stored
"""
