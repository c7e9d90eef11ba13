"""The HTML report of a database. Nothing here imports TVM."""
