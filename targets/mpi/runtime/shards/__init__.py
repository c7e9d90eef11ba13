"""Shards apart from any call: their handles, their files, and moving them between layouts."""
