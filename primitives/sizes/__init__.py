"""The primitives for programs whose sizes change from call to call."""
