"""Lifelines between the ranks of a launched job, along the edges of a binary tree.

However the hosts are cut off from each other, each part has a rank at the end of a cut edge. That
rank tells its neighbours, they tell theirs, and so every rank ends, with or without the launcher.
"""

import socket
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright.programs.errors import TargetError, warn

from .lifelines import Ending, Lifelines, timeout_seconds
from .sockets import Invitation, Listener, connect

FINISHED, ABORTING = b"f", b"a"
"""The farewells of a rank that has ended well, and of one that ends the job for a stated cause."""
_MAX_CAUSE_LENGTH = 300


class NeighbourWatch(NamedTuple):
    lifelines: Lifelines
    spans_hosts: bool
    """Whether the job has several hosts, even if this rank's neighbours are all on its own."""


def watch_neighbours(
    exchange: Callable[..., list[Any]], rank: int, name: str, react: Callable[[Ending], None]
) -> NeighbourWatch:
    """Connects this rank to its parent and children. All ranks call this.

    ``exchange`` takes a small value and perhaps an error, as ``Channel.exchange`` does.
    """
    try:
        timeout, error_text = timeout_seconds(), ""
    except TargetError as error:
        timeout, error_text = 0, str(error)
    names, hosts = zip(*exchange([name, socket.gethostname()], error_text), strict=True)
    parent, children = (rank - 1) // 2, range(len(hosts))[2 * rank + 1 : 2 * rank + 3]
    lines, cause = dict[socket.socket, int](), ""
    with Listener(is_public=any(hosts[child] != hosts[rank] for child in children)) as listener:
        invitations = exchange(listener.invitation)
        try:
            lines |= {connect(Invitation(*invitations[parent]), rank): parent} if rank else {}
        except OSError as error:
            cause = str(error)[:_MAX_CAUSE_LENGTH]
        causes = exchange(cause)
        for _ in (child for child in children if not causes[child]):
            child, line = listener.accepted.get()
            lines[line] = child
    if rank == 0 and any(causes):
        warn(f"{next(filter(None, causes))}, so the job may hang if a host is lost.")
    described = {line: f"{names[peer]} on {hosts[peer]}" for line, peer in lines.items()}
    return NeighbourWatch(Lifelines(described, react, timeout), len(set(hosts)) > 1)
