"""What all primitives build on.

Start with ``base``, the base class of ``Schedule``, and ``recording``, which has ``@primitive``.
``legality`` and ``value_flow`` prove a step, ``trace`` stores the steps, ``cursor`` finds and
replaces a statement, and ``tvm_bridge`` runs TVM's own primitives.
"""
