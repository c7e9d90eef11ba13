"""From a sharded function to the operations and local programs of each rank."""
