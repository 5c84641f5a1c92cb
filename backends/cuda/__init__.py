"""From the scheduled IR to a running kernel. `backend` defines the `cuda` and `sim` back ends.

`module` lowers a kernel and assembles its source file, from `codegen/` and the header in `summary`. `toolchain/`
compiles it, `launch/` starts it from Python, and `c_launcher/` prints host code that starts it from C.
`prediction` tells what a call would start and take, and `cliffs` why that is far above its floor.
"""
