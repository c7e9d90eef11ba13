"""Turns a sharded function into the operations and local programs of each rank.

``mapping`` decides which grid axes cut each loop and argument. ``global_plan`` derives from that
what all ranks compute and fetch. ``rank_scripts`` extracts one rank's operations from the global
plan, and ``local_programs`` its kernels. ``sharded_program`` ties these together.
"""
