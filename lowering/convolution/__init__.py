"""Expands each convolution into array ops that fusion plans like any others.

costs       chooses between an implicit GEMM and a direct loop, and chooses the layout of images
formulas    writes a convolution, or either of its gradients, as gathers and a matmul or a sum
expansion   the pass, which also stores the images that pass from one convolution to the next
"""
