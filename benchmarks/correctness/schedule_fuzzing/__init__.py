"""Random schedules of random programs. The tests run a few, and ``fuzz_schedules.py`` many."""
