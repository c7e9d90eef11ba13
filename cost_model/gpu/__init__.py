"""Features of GPU mappings, an estimate of their time, and the trained model that corrects it."""
