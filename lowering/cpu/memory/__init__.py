"""`bufferization` chooses the tiles to store, `scratch_allocation` places them, and `accumulators` elides copies.

`ownership` finds the scatters whose rows the threads can divide among themselves.
"""
