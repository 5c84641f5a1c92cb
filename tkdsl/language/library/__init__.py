"""The `tk.*` functions that are written in the language itself, so that they need nothing from any back end.

A plain function here is inlined like a user's helper. It fuses with its caller and has a derived gradient, and its
errors point at the user's line. `support` has what such functions share: coercion, axes, dtypes and argument checks.
`tkdsl/__init__.py` exports each module's `__all__`, except that `fft` and `linalg` are namespaces of their own.
"""
