"""The rules that derive a CPU search space from a program's axes and accesses."""
