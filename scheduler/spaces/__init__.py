"""Search spaces: the candidate schedules of a program on each kind of target."""
