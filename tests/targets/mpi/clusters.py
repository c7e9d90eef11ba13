"""Marks for the tests that need a second MPI, namespaces or Slurm. None of them skips in CI."""

import os

import pytest

from benchmarks.mpi.hosts import mpiexec_of, why_no_hosts
from benchmarks.mpi.slurm import why_no_slurm


def _skip_for(reason):
    is_skipped = bool(reason) and not os.environ.get("TILEWRIGHT_NO_SKIPS")
    return pytest.mark.skipif(is_skipped, reason=reason)


needs_open_mpi = _skip_for("" if mpiexec_of("openmpi") else "needs Debian's openmpi-bin")
needs_hosts = _skip_for(why_no_hosts())
needs_slurm = _skip_for(why_no_slurm())


def under(mpi, *values):
    """Returns the parameters of a test whose first is the name of an MPI."""
    return pytest.param(mpi, *values, marks=[needs_open_mpi] * (mpi == "openmpi"))


with_either_mpi = pytest.mark.parametrize("mpi", [under("mpich"), under("openmpi")])
