"""The steps that apply an identity. Each is argued once, in its docstring, and is not proved."""
