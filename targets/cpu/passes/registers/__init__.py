"""The passes that keep values in registers across the iterations of a loop."""
