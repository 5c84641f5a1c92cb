"""The back ends, which run IR: `cpu/`, `cuda/` and `interpreter/`. `sim/` is the PTX simulator.

`interface` is what the runtime asks of a back end. `cache` keeps compiled code on disk, and `guards` serializes the
size assumptions under which an entry is valid. `graphs` is the interface for several calls that are made as one.
`parallel_compilation` overlaps compiles.
"""
