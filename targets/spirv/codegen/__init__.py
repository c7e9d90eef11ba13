"""Emitting a SPIR-V module from a lowered shader."""
