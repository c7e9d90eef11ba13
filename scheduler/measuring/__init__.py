"""Compiling, checking and timing candidates in worker processes."""
