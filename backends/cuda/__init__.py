"""Scheduled IR to CUDA C, to PTX and cubin, to a launch."""
