"""The processes of a job: what starts them, how they connect, and how a loss is noticed."""
