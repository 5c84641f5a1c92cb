"""Matmuls whose operands the tensor cores decode: 2:4 sparse ones, and those that are scaled in blocks.

    tracing     follows an element back through views, to the array that it is read from
    matching    recognizes the arithmetic that decodes an operand
    views       before fusion, replaces that arithmetic with a load from a view, so that the matmul looks dense
    loads       after fusion, makes each such load name the real arrays; after tiling, splits it into a load of each
    costs       what the scheduler has to know

`tensor_scales` moves a tensor-wide scale out of the loop that sums such a matmul.
`tkdsl/ir/encodings.py` describes the encodings, and `backends/cuda/codegen/encoded/` prints the instructions.
"""
