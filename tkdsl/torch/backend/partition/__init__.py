"""Divides a graph into torch's ops and stages, each of which is one native call, and the stages into kernels.

`placement` hands to torch what it is priced to do faster, `dataflow` finds the dependences, `levels` finds where values
are stored whatever the plan, and `segments` cuts the graph there. Fusion then plans each segment as a whole.
`effects` has the ops that are not plain math: stores into inputs, and calls of the user's kernels.
"""
