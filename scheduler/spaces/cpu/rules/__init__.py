"""The rules that tile one stage on a CPU. Each file has one, and ``space.py`` lists them."""
