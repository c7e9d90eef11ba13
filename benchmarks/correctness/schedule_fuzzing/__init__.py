"""Random schedules of random programs. The tests run a slice, and ``fuzz.py`` runs many."""
