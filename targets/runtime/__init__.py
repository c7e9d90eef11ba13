"""Calling, exporting and loading a kernel on any target. Nothing here imports TVM."""
