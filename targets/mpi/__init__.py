"""The MPI target: from a sharded function to the steps of each rank, and running them."""
