"""The PyTorch integration. Importing this package imports neither PyTorch nor TVM."""
