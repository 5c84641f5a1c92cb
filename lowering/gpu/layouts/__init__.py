"""Which thread holds which element. `layout_inference` chooses layouts, from the MMAs' fragments or from `coalescing`.

`layout_conversion` applies them, and goes through shared memory where two disagree. `shuffles` keeps the
takes with constant indices out of it where it can. `views` looks through `arrange`. `bank_conflicts` fits a swizzle to
each conversion, and `sorting_networks` maps a bitonic sort onto registers, lanes and warps.
"""
