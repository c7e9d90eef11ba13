"""The launcher's processes on this host, and ending those that would outlive a failed job.

After a host is lost, Open MPI's mpiexec and daemons wait for it until TCP gives up, which takes a
quarter of an hour. Either MPI also leaves behind its ssh to that host.
"""

import os
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_LAUNCHERS = {
    *("mpiexec", "mpirun", "mpiexec.hydra", "hydra_pmi_proxy"),
    *("orterun", "orted", "prterun", "prted"),
}
_SECONDS_OF_GRACE = 4
_REAPER = f"""
read -r _
for _ in $(seq {_SECONDS_OF_GRACE}); do
    sleep 1; left=
    for pid; do kill -0 $pid && left="$left $pid"; done
    [ "$left" ] || exit
    set -- $left
done
kill -KILL "$@"
"""
"""Drops each process as it ends, since its id may then pass to another."""

_reapers: list[subprocess.Popen[bytes]] = []
"""Each waits for the end of its input, so its pipe must stay open for as long as this process."""


def ancestors() -> Iterator[Path]:
    """Yields the folders in /proc of this process's parent, its parent's parent, and so on."""
    folder = Path("/proc/self")
    while parent := int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1]):
        yield (folder := Path(f"/proc/{parent}"))


def children_of(pid: int) -> list[int]:
    children: list[int] = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):  # That thread has ended.
            children += map(int, listing.read_text().split())
    return children


def _own_launchers() -> list[int]:
    """Returns the daemon that started this rank, and mpiexec if that is the daemon's parent."""
    found: list[int] = []
    with suppress(OSError):  # An ancestor belongs to another user, and so is not of this job.
        for folder in ancestors():
            if (folder / "exe").readlink().name in _LAUNCHERS:
                found.append(int(folder.name))
            elif found:
                break
    return found


def end_launcher_after_this_rank() -> None:
    """Has the launcher's processes killed, if they are still there soon after this rank's end."""
    launchers = _own_launchers()
    if pids := {*launchers, *(c for pid in launchers for c in children_of(pid))} - {os.getpid()}:
        reaper = subprocess.Popen(
            ["/bin/sh", "-c", _REAPER, "sh", *map(str, pids)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        _reapers.append(reaper)
