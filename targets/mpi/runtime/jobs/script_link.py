"""How a spawned rank finds the script that started it. This module is quick to import."""

import json
import os
import secrets
import socket
import sys
from multiprocessing.connection import Connection

from .lifelines import die_with
from .processes import end_launcher_after_this_rank
from .sockets import Invitation, connect

INVITATION_VARIABLE = "TILEWRIGHT_MPI_INVITATION"


def connect_to_script() -> Connection:
    """Returns the connection for requests, and ties this process's life to the script's.

    This comes before MPI starts, which blocks for ever if the other ranks have already exited. So
    the rank has no number yet, and labels its two connections ``2 * n`` and ``2 * n + 1``.
    """
    invitation = Invitation(*json.loads(os.environ.pop(INVITATION_VARIABLE)))
    label = 2 * secrets.randbits(63)
    if invitation.hosts[0] != socket.gethostname():
        end_launcher_after_this_rank()
    try:
        die_with(connect(invitation, label))
        return Connection(connect(invitation, label + 1).detach())
    except OSError as error:
        sys.exit(f"{error}. Start the script itself with mpiexec or srun.")
