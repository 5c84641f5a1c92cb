"""Passes that rearrange a matmul and the arithmetic around it.

accumulator_fusion  fuses additions into matmuls
matmul_epilogues    folds the scales that follow a matmul
row_scales          keeps row-scaled matmuls on tensor cores
tf32x3              writes a 3xTF32 matmul as three tf32 ones
"""
