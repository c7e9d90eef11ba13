"""What a function reads and writes: index expressions, integer sets and dataflow."""
