"""The steps that apply an identity. Each is argued once, in its docstring, and is not proved.

``widen_loops`` is here too, because it leads up to ``skip_masked``.
"""
