"""The SSA IR with structured control flow that every stage of the compiler shares.

`core` has values, ops and functions, typed by `dtypes`, symbolic `sizes` and GPU `layouts`; `ops/` defines every op.
Passes use `builder`, `rewrite` and `analysis/`, and record guards in `assumptions`. `verify` checks the result,
`text` prints it and `parse` reads it back. `serialization` is the stable format that exported programs hold, and
`encodings` describes sparse and block-scaled operands.
"""
