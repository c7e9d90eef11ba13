"""Targets: each describes a machine, and compiles, runs and times kernels on it."""
