"""The CPU's own lowering passes, in particular those that select instructions."""
