"""Plans the loop nest of one launch, from the scalar expression for each output element.

nodes, elements     scalar expressions over named axes, and the inlining that builds them from array ops
indices, reshapes   index arithmetic: contiguity, bounds, and linearizing and delinearizing reshapes
flat_indices        finds the row and the column in a flat index
exchanges           values that a tile computes once, and then reads at several index patterns
planning            chooses which axes form the grid, which are looped over and which are held whole
sub_axes            matches the axes of the outputs with one another
refinement          narrows the grid where reductions would be recomputed
nests               the plan that results
collapsing          makes one axis of several short ones, such as an image's rows and columns
reduction_loops     loop fusion: chooses which reductions and stores share a loop
crossed_sums        holds rows whole, so that one loop reduces along both axes
sum_fusion          moves the terms of a sum into another nest that computes them too
tile_axes           chooses which axes are tiled
"""
