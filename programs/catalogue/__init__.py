"""The built-in workloads, and how NumPy and PyTorch compute each of them."""
