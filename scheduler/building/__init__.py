"""From a program's groups to one checked kernel: their schedules, the disk cache, and linking."""
