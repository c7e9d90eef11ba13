"""The MPI target: plans the operations of each rank for a sharded function, and runs them."""
