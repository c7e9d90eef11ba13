"""Runs another script with messages cut into pieces of the given few bytes, as long ones are."""

import runpy
import sys

from tilewright.targets.mpi.runtime import transport

transport.MAX_PIECE_BYTES, sys.argv = int(sys.argv[1]), sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
