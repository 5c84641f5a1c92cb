"""Kernels that take lists of arrays, parsed without regard to how long the lists are.

A loop over lists is parsed once for each *kind* of member (`parser.py`). The program is then cut at those loops into
stages (`stages.py`), each an ordinary function that the runtime starts once, or once for every member.
"""
