"""Lowering: passes from IR to IR. `gpu/passes.py` and `cpu/passes.py` list each target's passes in order.

prepare                     the first list of passes on every target, which moves all array work into grids
passes/                     target-independent passes, such as CSE, DCE, LICM and tiling
algebra/                    algebraic rewrites before fusion, such as reordering a chain of matmuls
fusion/, autodiff/          operator fusion, and reverse-mode automatic differentiation
convolution/                expands each convolution into an implicit GEMM or a direct loop
vmap/                       batches a whole function, for `torch.vmap` and `jax.vmap`
floor/                      the least time that a program needs, by which a plan is judged
gpu/, cpu/                  each target's scheduler and passes
pass_manager                runs a list of passes, and verifies the IR
schedule, schedule_files    the `Schedule` record (tile sizes, pipeline stages and so on), and its file format
chip                        the machine parameters that fusion uses
conditions, demand          mask analysis: which elements a `where` keeps, and so which elements are ever used
performance_warnings        collects the warnings about programs that are correct but slow
rewriting, union_find, memo tools for passes: def-use chains, op expansion, disjoint sets and memoization
"""
