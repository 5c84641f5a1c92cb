"""Operator fusion: turns whole-array math into the tile loops that a user could have written. See `docs/fusion.md`.

Input and output are both array-stage IR. `fuse` in `lowering/prepare.py` runs these steps:

    preprocess/         rewrites control flow and very large matmuls, so that each block can be fused by itself
    sorting/            lowers sorts and selections
    partition/          divides array work into launches, and chooses the intermediates to materialize
    cost_model/         predicts the time of each candidate
    loop_nests/         plans the grid, loops and tiles of each launch
    online_reduction/   lets dependent reductions share one loop, as in online softmax
    split_reduction/    splits long reductions, as in split-K
    emit/               writes each plan as IR

They share `sizing` and `occupancy` (size queries), `buffers` (scratch memory) and `notes` (the report). Their terms:

    deferred    an array that no emitted op defines yet; it is *pending* if it is not stored either
    nest        the loop nest of one launch
    domain      an iteration domain: the axes that a loop runs over
    loop        a reduction loop over the tiles of a domain; `explain` calls it a sweep, and a pass if it reduces
    held whole  an axis that is not tiled, because every tile has all of it (as in a persistent reduction)
    window      a rectangular slice of memory, which a plain load or store can address
"""
