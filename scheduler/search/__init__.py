"""The search: which candidates to measure, and which of them is the best so far."""
