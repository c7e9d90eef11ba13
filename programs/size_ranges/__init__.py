"""Ranges of symbolic sizes: the values to be fast at, and the tests that pick a call's schedule."""
