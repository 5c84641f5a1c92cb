"""Runs the IR in NumPy, at any stage."""
