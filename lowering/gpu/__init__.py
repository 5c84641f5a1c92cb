"""Tile stage to scheduled stage, for NVIDIA GPUs. `pipeline.lower` lists the passes in order."""
