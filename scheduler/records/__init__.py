"""The tuning database, and the trials that it holds."""
