"""``Schedule``, its primitives, their legality checks, and traces."""
