"""What `benchmarks/gpu.py` and `pytest -m gpu` share. `examples/` must be on the path. See docs/gpu-testing.md."""
