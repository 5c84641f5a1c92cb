"""`kernel.tune`. A `race` times candidates on a `bench`, and `records` keeps the winner for later calls.

Every program imports `records`, so nothing is imported here: the rest loads only when it is used.
"""
