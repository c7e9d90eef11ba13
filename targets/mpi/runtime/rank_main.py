"""The main program of a spawned rank: serves the requests of the user's script."""

import os
import re
import socket
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from ...cpu.runtime.cores import allowed_cpus
from .jobs.placement import survey
from .rank_server import RankServer
from .transport import Channel, load_mpi, wait


def _pin_to_own_cores(index: int, count: int) -> None:
    cpus = allowed_cpus()
    if each := len(cpus) // count:
        os.sched_setaffinity(0, cpus[index * each : (index + 1) * each])


def _unlink_shared_memory(channel: Channel) -> None:
    """Removes MPICH's files in /dev/shm once all ranks have mapped them.

    MPICH removes them in MPI_Finalize, which these ranks never reach. The memory stays mapped.
    """
    wait([channel.comm.Ibarrier()])
    for path in re.findall(
        r" (/dev/shm/mpich_shm_\w+)$", Path("/proc/self/maps").read_text(), re.M
    ):
        Path(path).unlink(missing_ok=True)


def serve(link: Connection) -> None:
    world = load_mpi().COMM_WORLD
    server = RankServer(Channel(world, has_lifelines=True))
    placement, sharers = survey(server.channel.comm)
    _unlink_shared_memory(server.channel)
    _pin_to_own_cores(sharers.index(world.rank), len(sharers))
    link.send((world.rank, socket.gethostname(), placement))
    while True:
        try:
            link.send(("", server.serve(*link.recv())))
        except (EOFError, ConnectionError):
            os._exit(1)
        except Exception as error:
            link.send((f"rank {world.rank} raised {error!r}.\n{traceback.format_exc()}", None))
