"""Writes a planned launch as IR, and describes it in the report.

loops                   emits the grid, its loops and their stores
tiles                   emits each scalar expression as ops on tiles
shared_sums             lets the tiles along one axis all add to the same array
chained_sums            makes nested sums of matmuls share one accumulator
masked_tile_skipping    narrows a loop's bounds to skip fully masked tiles, as in causal attention
data_masks              finds the masks that need a list of visible tiles instead, such as document ids
mask_bounds             interval analysis, which tells whether a block is empty or full
tile_lists              emits the launch that writes that list
loaded_scalars          finally sinks scalars that are loaded from arrays into the grids that use them
explanation             writes the text that `explain` prints
"""
