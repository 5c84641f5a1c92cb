"""Divides array work into launches, and decides which intermediates are materialized (stored to memory).

statements, arrays  walk each block, and record the deferred arrays until a store, a loop or a grid needs them
launches            turns the outputs that are needed into launches, by the steps below
materialization     finds the materialization points that the ops alone decide
drafts              plans and prices the launches for one choice of the others, without side effects
search              chooses them by predicted time
horizontal_fusion   merges the plans of independent outputs into one launch
shared_sweeps       lets one launch also add up another's sum along its other axis, as attention's gradient does
summation_order     finds sums that would be computed twice, in different orders
"""
