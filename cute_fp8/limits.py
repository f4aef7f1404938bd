"""How large a call and a kernel may be."""

# Kernels count positions and tiles in 32 bits, and step a little past the last. Byte offsets have 64 bits.
MAX_EXTENT = 2**31 - 2**20
MAX_STRIDE_BYTES = 2**40 - 1  # of a bulk copy
MAX_TERMS = 1024  # each is unrolled for all of a thread's elements, so a longer kernel takes minutes to compile
MAX_BUFFERS = 128  # their addresses, strides and descriptors must fit in a launch's parameters
