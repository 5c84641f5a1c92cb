"""Calls with lists of arrays.

A call is matched to a parse (`plans.py`), whose stages are programs of their own (`programs.py`). `steps.py` runs each
stage for many members at once where it can, and `calls.py` keeps all that for the next call with the same shapes.
"""
