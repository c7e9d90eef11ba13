"""The CPU target: lowering, instruction selection, calling and export."""
