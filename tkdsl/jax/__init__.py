"""Kernels in JAX. A call on tracers imports this package, and enters at `calls`.

`narrowing` fits its results to JAX's dtypes. `primitive` puts a call into jaxprs and batches it, and `gradients`
differentiates it. `launches` compiles it for XLA's buffers, and `handler` is what XLA calls as the program runs.
"""
