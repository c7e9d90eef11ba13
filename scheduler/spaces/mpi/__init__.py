"""The search space of the MPI target: ways to distribute a program over a grid of ranks."""
