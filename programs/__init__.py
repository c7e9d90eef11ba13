"""Loading programs, analysing them, the workload catalogue and reference results."""
