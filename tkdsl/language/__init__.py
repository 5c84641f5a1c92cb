"""The `tk.*` functions. Each runs while a kernel is parsed, and appends ops to the current `scope.Scope`.

`values` defines what a kernel's variables hold, and `size_facts` proves or guards relations between their sizes.
`broadcasting` and `numbers/` promote operands, and `indexing/` implements subscripts. `arithmetic` has the elementwise
ops; the other modules are named after their functions, and `suggestions` has hints for NumPy, torch and Triton users.
`library/` has the functions that are written in the language itself, and `complex_rules` sends complex operands there.
"""
