"""Graphs: sequences of kernel calls that are made as one, with their temporaries in one planned arena.

`graph` plans a run for each set of sizes, `callees` finds each kernel's variant, and `arena` shares memory by liveness.
A back end then makes the calls natively, and `stepping` makes them one by one for the others.
"""
