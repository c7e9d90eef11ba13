"""Calling CPU kernels: their arguments, their threads, and exported libraries."""
