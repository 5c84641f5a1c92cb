"""The CPU back end. `backend` finds a `program` in the cache or calls `compiler`, and `executable` runs it.

`codegen/` writes LLVM IR with the tools in `llvm/`, and `threading/` runs grids in parallel. Running code gets its
memory from `scratch`, and calls back into Python through `python_api`. `graphs` runs many calls as one.
"""
