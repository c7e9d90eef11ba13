"""Tensor intrinsics: matching a block with a description, and putting its code in place."""
