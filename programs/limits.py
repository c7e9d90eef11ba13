"""Limits on the size of a program, well above real use. Past one, loading refuses at once."""

MOST_SOURCE_BYTES = 1 << 20
MOST_BLOCKS = 500
MOST_NESTED_LOOPS = 48
MOST_ELEMENTS = 2**31 - 1
"""In one buffer, because kernels index with 32 bits."""
