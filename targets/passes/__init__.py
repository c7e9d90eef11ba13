"""Lowering passes and helpers that assume no particular target."""
