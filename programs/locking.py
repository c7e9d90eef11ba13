"""The lock around the global state of TVM's parser and of isl's context."""

import os
import threading

COMPILER_LOCK = threading.RLock()
"""There is one lock for both, because a parsed script may schedule, and a step may parse."""

# A child must not inherit the lock from a thread that does not exist in it.
os.register_at_fork(
    before=COMPILER_LOCK.acquire,
    after_in_parent=COMPILER_LOCK.release,
    after_in_child=COMPILER_LOCK.release,
)
