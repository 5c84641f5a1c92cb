"""Tile loops to vector loop nests, packed products and scratch memory."""
