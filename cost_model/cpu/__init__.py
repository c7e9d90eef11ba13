"""The CPU's cost model: features, an analytic estimate, and the pretrained correction."""
