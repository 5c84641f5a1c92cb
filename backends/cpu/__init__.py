"""Compiles the CPU's plans to machine code with LLVM, and runs them."""
