"""The front end: an abstract interpreter that turns a kernel's Python source into array-stage IR.

`kernel.parse` is the entry point. The parser is one chain of subclasses: `expressions`, `statements`, `updates`,
`control_flow/` and `calls`. `constants`, `purity` and `dependencies` track the compile-time values that it reads.
Afterwards `mem2reg` promotes accumulators, and `bounds` inserts the bounds checks that `inequalities` hoists.
`lists/` extends the parser to lists of arrays.
"""
