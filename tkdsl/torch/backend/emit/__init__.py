"""Turns a partitioned graph into code.

`sources` writes each segment as a kernel, `kernels` compiles the distinct ones, `stages` writes the function that makes
a stage's one call, and `recovery` runs a stage in torch when that call cannot be made.
"""
