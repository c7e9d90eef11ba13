"""Search spaces, the search, measuring and records."""
