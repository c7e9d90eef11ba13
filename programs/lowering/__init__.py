"""The lowering that the targets share with the compiled reference."""
