"""``Schedule``, its primitives, their legality checks, and traces.

Each module here holds one family of primitives as a base class of ``schedule.Schedule``. What they
share is in ``core``.
"""
