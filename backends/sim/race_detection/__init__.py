"""Happens-before race detection: `vector_clocks` over the agents in `clocks`, with `shadow_memory` for each cell.

`patterns` of fences and strong accesses pass `releases` between any threads, and `earlier_launches` may still run.
`tensor_shadow` has the rules of tensor memory.
"""
