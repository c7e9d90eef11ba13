"""Finding fast schedules: search spaces, the search, measuring, records, sweeps and reports.

Start at ``tuning.py`` for ``tw.tune``, and at ``compiling.py`` for ``tw.compile``.
"""
