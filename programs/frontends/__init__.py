"""Front ends: from TVMScript or a TVM object to a normalized, validated ``Program``."""
