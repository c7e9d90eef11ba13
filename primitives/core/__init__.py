"""What all primitives build on: schedule state, traces, proofs and the bridge to TVM."""
