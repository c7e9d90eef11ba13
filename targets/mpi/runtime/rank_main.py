"""The main program of a spawned rank: connects to the user's script, and serves its requests."""

import os
import re
import select
import socket
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from ...cpu.runtime.cores import allowed_cpus
from .rank_server import RankServer
from .spawned import socket_address
from .transport import Channel, load_mpi, wait


def _exit_on_hangup(link: Connection) -> None:
    """Ends this process as soon as the user's script dies, even in the middle of a kernel."""
    hangups = select.poll()
    hangups.register(link, select.POLLRDHUP)
    hangups.poll()
    os._exit(1)


def _pin_to_own_cores(rank: int, count: int) -> None:
    cpus = allowed_cpus()
    if each := len(cpus) // count:
        os.sched_setaffinity(0, cpus[rank * each : (rank + 1) * each])


def _unlink_shared_memory(channel: Channel) -> None:
    """Removes MPICH's files in /dev/shm once all ranks have mapped them.

    MPICH removes them in MPI_Finalize, which these ranks never reach. The memory stays mapped.
    """
    wait([channel.comm.Ibarrier()])
    for path in re.findall(
        r" (/dev/shm/mpich_shm_\w+)$", Path("/proc/self/maps").read_text(), re.M
    ):
        Path(path).unlink(missing_ok=True)


def serve(folder: str) -> None:
    # Watch the script before initializing MPI, which blocks for ever if the other ranks have
    # already exited because the script died.
    with socket_address(folder) as address:
        (client := socket.socket(socket.AF_UNIX)).connect(address)
    link = Connection(client.detach())
    threading.Thread(target=_exit_on_hangup, args=[link], daemon=True).start()
    server = RankServer(Channel(world := load_mpi().COMM_WORLD))
    _unlink_shared_memory(server.channel)
    link.send((world.rank, world.size, os.getpid()))
    _pin_to_own_cores(world.rank, world.size)
    while True:
        try:
            link.send(("", server.serve(*link.recv())))
        except (EOFError, ConnectionError):
            os._exit(1)
        except Exception as error:
            link.send((f"rank {world.rank} raised {error!r}.\n{traceback.format_exc()}", None))
