"""Tensor graphs: what the importers of PyTorch and ONNX share on the way to a program."""
