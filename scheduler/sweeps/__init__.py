"""Sweeps: many programs, shapes and targets from one file, timed beside libraries."""
