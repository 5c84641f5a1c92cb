"""What `benchmarks/gpu.py` and `pytest -m gpu` share. See docs/gpu.md."""
