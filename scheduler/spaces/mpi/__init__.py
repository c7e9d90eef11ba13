"""The rules of the MPI target."""
