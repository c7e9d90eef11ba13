"""Features of candidates, an analytic estimate of their time, and the learned ranker."""
