"""Kernels as callable objects: arguments, variants, back ends and ahead-of-time compilation."""
