"""The rules that rewrite a program before it is tiled. Each file has one, which any target may use.

A rule is a ``structures.Rewrite``, and a space lists those that it wants, in order.
"""
