"""Passes and tools that divide work among lanes, blocks or cores.

batching            the rules that run many iterations of a grid in one tile, as `vmap` does
small_iterations    applies them where one iteration is too small
loop_chunks         cuts a loop into parts for several workers
axis_cutting        cuts an axis that is held whole likewise
carried_scans       finds the scans that a loop carries from tile to tile
"""
