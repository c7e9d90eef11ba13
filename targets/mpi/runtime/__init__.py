"""Starting ranks, moving data between them, and running their operations."""
