"""The results that every kernel is compared with, and the inputs that it is tried on."""
