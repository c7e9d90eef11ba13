"""The passes that select vector instructions in flat code."""
