"""Calling CPU kernels: arguments, threads, and exported libraries."""
