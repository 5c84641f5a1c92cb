"""Turns whole-array math into the tile loops that a user could have written. `docs/fusion.md` is the map."""
