"""The runtime: kernels as callable objects that compile just in time.

A call enters at `kernel`. `dispatch` tries the `fast_path` for its `call_key`, or else describes its `arguments`
(through `interop/`), checks them for `overlap` and `aliasing`, and finds or builds one of the `variants` on one of the
`backends`. `signature`, `built` and `report` serve ahead-of-time compilation, and `tuning/` is the autotuner.
`lists/` runs the calls that take lists of arrays, and `graphs/` many calls as one.

For PyTorch and JAX, which it reaches through `hooks`, it has `derived` gradients, users' `backward_rules`, `batched`
programs for `vmap`, and kernels `loaded` from an exported program.
"""
