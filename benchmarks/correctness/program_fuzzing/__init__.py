"""Random programs over every type and operator, with hard data and NumPy as the oracle."""
