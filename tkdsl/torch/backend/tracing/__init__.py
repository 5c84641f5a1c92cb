"""From Dynamo's graph to an ATen graph, at less cost than AOTAutograd's where no gradient is needed.

`inference` leaves out its run-time wrappers, `layers` has it trace each distinct layer once, and `shapes` spares
Dynamo some symbols and some graphs. `aliasing` tests what Dynamo leaves unguarded. Where a gradient is
needed, `saving` chooses what the backward pass is given.
"""
