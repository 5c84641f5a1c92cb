"""Indexing: `subscripts` parses `x[...]` into `selections`, `views` maps those to memory, `loads_stores` uses them.

Assignment into a computed array goes through `local_arrays`, `aliases` and `replacement`, and `masks` has the booleans.
"""
