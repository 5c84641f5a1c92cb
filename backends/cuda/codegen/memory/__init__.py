"""Prints the ops that move data between global memory, shared memory and registers.

loads_stores, gather_scatter     a thread's own accesses, by window and by index
stepped_pointers, scale_loads    take address arithmetic out of loops
prefetched_tiles, unpacking      carry narrow elements as words, and unpack sub-byte fields
ring_buffers, gathered_rows      the producer's TMA and `cp.async` loads, and the consumers' waits
signals                          each role's waits and arrivals for the slots that threads or MMAs fill or read
operand_transforms               transposes or permutes a tile in shared memory
tma_store, ordered_adds          stores and adds by TMA
look_back                        the words that the blocks of a scan pass to one another
"""
