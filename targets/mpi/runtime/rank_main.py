"""The main program of a rank that a plain script started."""

import os
import re
import select
import socket
import threading
from multiprocessing.connection import Connection
from pathlib import Path

from ...cpu.runtime.cores import allowed_cpus
from .rank_server import Host
from .transport import Channel, binding, wait


def _end_with(link: Connection) -> None:
    """Even in the middle of a kernel, if the script is killed."""
    hangups = select.poll()
    hangups.register(link, select.POLLRDHUP)
    hangups.poll()
    os._exit(1)


def _take_a_share_of_the_cores(rank: int, count: int) -> None:
    cpus = allowed_cpus()
    if each := len(cpus) // count:
        os.sched_setaffinity(0, cpus[rank * each : (rank + 1) * each])


def _unlink_shared_memory(channel: Channel) -> None:
    """MPICH does so in MPI_Finalize, which these ranks never reach. It stays mapped."""
    wait([channel.comm.Ibarrier()])
    for path in re.findall(
        r" (/dev/shm/mpich_shm_\w+)$", Path("/proc/self/maps").read_text(), re.M
    ):
        Path(path).unlink(missing_ok=True)


def serve(address: str) -> None:
    # Before MPI starts, since a rank that waits in it for a dead script's ranks waits for ever.
    (door := socket.socket(socket.AF_UNIX)).connect(address)
    link = Connection(door.detach())
    threading.Thread(target=_end_with, args=[link], daemon=True).start()
    host = Host(Channel(world := binding().COMM_WORLD))
    _unlink_shared_memory(host.channel)
    link.send((world.rank, world.size, os.getpid()))
    _take_a_share_of_the_cores(world.rank, world.size)
    while True:
        try:
            link.send(("", host.serve(*link.recv())))
        except (EOFError, ConnectionError):
            os._exit(1)
        except Exception as error:
            link.send((f"rank {world.rank} raised {error!r}.", None))
