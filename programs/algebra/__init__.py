"""The identities that go beyond reordering: where each applies, and how far it may move a result.

The steps that apply them are in ``primitives/algebra``.
"""
