"""The importer of ONNX files. Its modules need the package ``onnx``."""
