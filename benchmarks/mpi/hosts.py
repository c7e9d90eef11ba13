"""Network namespaces that stand in for the hosts of a cluster, and launchers for either MPI.

    python -m benchmarks.mpi.hosts    # Measures the bandwidth of the links under both MPIs.

Each host has its own name, address, /dev/shm, temporary folder and, if there are enough, cores. All
share the files of this machine. A link joins each to a switch, which has a namespace too, so this
machine's own network is never changed. This needs root, iproute2 and util-linux.
"""

import argparse
import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

MPIS = ("mpich", "openmpi")
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_INTERFACE = "eth0"
_UNSHARE = ("unshare", "--net", "--uts", "--ipc", "--mount")
_SECONDS_OF_BURST = 0.001
_LEAST_BURST_BYTES = 16 << 10
_REMOTE_SHELL = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host=$1; shift; command="$*"
case $host in {cases} *) exit 255;; esac
stall() {{ [ ! -e {folder}/$host.cut ] || exec sleep infinity; }}
stall; mkfifo {folder}/$$; exec 3<>{folder}/$$; rm {folder}/$$
[ -z "$HOSTS_FRESH_LOGIN" ] || set -- env -i "PATH=$PATH" "HOME=$HOME" "$@"
setsid --fork sh -c '"$@" 3>&-; echo $? >&3' sh "$@" sh -c "$command"
read -r status <&3; stall; exit $status
"""
"""Stands in for ssh. A launcher cannot signal the remote command, nor see it end after a cut."""
_EXCHANGE = """
import sys, time
import numpy as np
from mpi4py import MPI
world, (out, back) = MPI.COMM_WORLD, np.ones((2, int(sys.argv[1])), np.uint8)
for _ in range(2):
    world.Barrier()
    start = time.perf_counter()
    world.Sendrecv(out, 1 - world.rank, recvbuf=back, source=1 - world.rank)
    world.Barrier()
if world.rank == 0:
    print(8 * out.size / (time.perf_counter() - start))
"""


@dataclass(frozen=True)
class Launcher:
    """The start of a command line, which a program and its arguments follow, and its variables."""

    prefix: list[str]
    environment: dict[str, str]

    def run(self, *program: object, **options) -> subprocess.CompletedProcess[str]:
        command = [*self.prefix, *map(str, program)]
        options = {"capture_output": True, "stdin": subprocess.DEVNULL} | options
        return subprocess.run(command, env=self.environment, text=True, **options)


def mpiexec_of(mpi: str) -> str | None:
    """Returns the launcher of PyPI's MPICH or of Debian's Open MPI, if that is installed."""
    if mpi == "mpich":
        return shutil.which("mpiexec", path=sysconfig.get_path("scripts"))
    return shutil.which("mpiexec.openmpi")


def environment_for(mpi: str) -> dict[str, str]:
    """Returns this process's variables, with those that make mpi4py load one of ``MPIS``."""
    if mpi == "mpich":
        return dict(os.environ)
    return os.environ | {
        "MPI4PY_LIBMPI": "libmpi.so.40",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        # Looking for network cards that are not there takes most of a second in every rank.
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,vader,tcp",
    }


def _cores_of(index: int, count: int) -> str:
    """Returns one of ``count`` equal parts of the cores, or all if there are too few."""
    cpus = sorted(os.sched_getaffinity(0))
    each = len(cpus) // count
    return ",".join(map(str, cpus[index * each : (index + 1) * each] or cpus))


def _mpiexec(mpi: str, ranks: int, *options: str) -> list[str]:
    """Returns a command that starts ranks, each on cores of its own if there are enough."""
    if mpi == "openmpi":
        options += ("--oversubscribe", "--bind-to", "none")
    cases = "".join(f"{rank}) c={_cores_of(rank, ranks)};; " for rank in range(ranks))
    pin = f'case ${{PMI_RANK:-$OMPI_COMM_WORLD_RANK}} in {cases}esac; exec taskset -c $c "$@"'
    return [str(mpiexec_of(mpi)), "-n", str(ranks), *options, "sh", "-c", pin, "sh"]


def on_this_host(mpi: str, ranks: int) -> Launcher:
    """Returns a launcher whose ranks talk through shared memory."""
    return Launcher(_mpiexec(mpi, ranks), environment_for(mpi))


def why_no_hosts() -> str:
    """Returns what keeps this process from making hosts, or nothing."""
    tools = ("ip", "tc", "unshare", "nsenter")
    if missing := [tool for tool in tools if not shutil.which(tool, path=SYSTEM_PATH)]:
        return f"needs {', '.join(missing)}"
    trial = subprocess.run([*_UNSHARE, "true"], capture_output=True)
    return "needs the right to make namespaces" if trial.returncode else ""


class Hosts(contextlib.AbstractContextManager):
    """Hosts 0, 1, ..., whose links carry ``rate`` bits a second each way, or have no limit.

    A namespace has no name, and lives as long as a process in it, so any number of these can exist
    at once. Leaving the ``with`` block kills every process on the hosts.
    """

    def __init__(self, count: int = 2, rate: float | None = None) -> None:
        self.names = [f"node{host}" for host in range(count)]
        self.addresses = [f"10.0.0.{host + 1}" for host in range(count)]
        self._holders: list[subprocess.Popen[bytes]] = []
        self._folder = tempfile.TemporaryDirectory(prefix="hosts")
        self.folder = Path(self._folder.name)
        try:
            self._build()
            self.limit(rate)
        except BaseException:
            self.close()
            raise

    def _build(self) -> None:
        for _ in range(len(self.names) + 1):
            # Each namespace is held by a process that ends when this one does, however that ends.
            command = [*_UNSHARE, "sh", "-c", "echo; exec cat"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._holders.append(subprocess.Popen(command, start_new_session=True, **pipes))
            if not self._holders[-1].stdout.readline():
                raise OSError(f"a host {why_no_hosts()}.")
        table = zip(["127.0.0.1", *self.addresses], ["localhost", *self.names], strict=True)
        (self.folder / "hosts").write_text("".join(f"{a} {name}\n" for a, name in table))
        self._configure(-1, "ip link add switch up type bridge")
        for host, (name, address) in enumerate(zip(self.names, self.addresses, strict=True)):
            (self.folder / name).mkdir()
            far_end = f"peer name {_INTERFACE} netns {self._holders[host].pid}"
            self._configure(-1, f"ip link add {name} up master switch type veth {far_end}")
            self._configure(
                host,
                f"hostname {name}",
                f"mount --bind {self.folder}/hosts /etc/hosts",
                "mount -t tmpfs shm /dev/shm",
                "mount -t sysfs sys /sys",
                "ip link set lo up",
                f"ip link set {_INTERFACE} addrgenmode none",
                f"ip address add {address}/24 dev {_INTERFACE}",
                f"ip link set {_INTERFACE} up",
            )
        cases = [f"{name}) set -- {shlex.join(self.on(n))};;" for n, name in enumerate(self.names)]
        script = _REMOTE_SHELL.format(cases=" ".join(cases), folder=self.folder)
        (self.folder / "remote").write_text(script)
        (self.folder / "remote").chmod(0o755)

    def _enter(self, host: int) -> list[str]:
        target = f"--target={self._holders[host].pid}"
        enter = f'exec nsenter {target} --net --uts --ipc --mount env -C "$PWD" "$@"'
        return ["sh", "-c", enter, "sh"]

    def _configure(self, host: int, *commands: str) -> None:
        """Runs commands on a host, or on the switch, which is host -1."""
        command = [*self._enter(host), "sh", "-ec", "\n".join(commands)]
        subprocess.run(command, env={"PATH": SYSTEM_PATH}, check=True)

    def on(self, host: int) -> list[str]:
        """Returns the start of a command line that runs a program on a host."""
        own = ["env", f"TMPDIR={self.folder / self.names[host]}"]
        return [*self._enter(host), *own, "taskset", "-c", _cores_of(host, len(self.names))]

    def environment(self, mpi: str) -> dict[str, str]:
        """Returns the variables with which an mpiexec on one host starts ranks on the others."""
        remote = str(self.folder / "remote")
        if mpi == "openmpi":
            return environment_for(mpi) | {"OMPI_MCA_plm_rsh_agent": remote}
        # UCX would see that all hosts have one kernel, and would bypass the links.
        launch = {"HYDRA_LAUNCHER": "rsh", "HYDRA_LAUNCHER_EXEC": remote, "UCX_TLS": "tcp,self"}
        return environment_for(mpi) | launch

    def launcher(self, mpi: str, ranks_per_host: int = 1) -> Launcher:
        """Returns an mpiexec on host 0. Consecutive ranks share a host."""
        slots = ",".join(f"{name}:{ranks_per_host}" for name in self.names)
        mpiexec = _mpiexec(mpi, ranks_per_host * len(self.names), "-host", slots)
        return Launcher([*self.on(0), *mpiexec], self.environment(mpi))

    def script(self, mpi: str, ranks_per_host: int = 1) -> Launcher:
        """Returns what runs a plain script on host 0, with a host file that lists all hosts.

        As over ssh, the other hosts then see only the variables that mpiexec sends them.
        """
        path = self.folder / f"{mpi}-{ranks_per_host}.hosts"
        separator = ":" if mpi == "mpich" else " slots="
        path.write_text("".join(f"{name}{separator}{ranks_per_host}\n" for name in self.names))
        variable = "HYDRA_HOST_FILE" if mpi == "mpich" else "OMPI_MCA_orte_default_hostfile"
        own = {variable: str(path), "HOSTS_FRESH_LOGIN": "1"}
        return Launcher(self.on(0), self.environment(mpi) | own)

    def limit(self, rate: float | None) -> None:
        """Sets the bits a second that every link carries each way. None lifts the limit."""
        queue = "pfifo limit 10000"
        if rate is not None:
            burst = max(int(rate / 8 * _SECONDS_OF_BURST), _LEAST_BURST_BYTES)
            queue = f"tbf rate {rate:.0f}bit burst {burst} latency 50ms"
        self._configure(-1, *(f"tc qdisc replace dev {name} root {queue}" for name in self.names))
        for host in range(len(self.names)):
            self._configure(host, f"tc qdisc replace dev {_INTERFACE} root {queue}")

    def cut(self, host: int) -> None:
        """Makes the switch drop a host's packets. No host is told, as when a far cable fails."""
        (self.folder / f"{self.names[host]}.cut").touch()
        self._configure(-1, f"ip link set {self.names[host]} nomaster")

    def pids(self, host: int) -> list[int]:
        """Returns the processes that run on a host."""
        holder, found = self._holders[host].pid, []
        namespace = Path(f"/proc/{holder}/ns/net").readlink()
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):  # The process has ended.
                if int(process.name) != holder and (process / "ns/net").readlink() == namespace:
                    found.append(int(process.name))
        return found

    def ranks(self, host: int) -> list[int]:
        """Returns the processes on a host that a launcher gave a rank, and their children."""
        found = []
        for pid in self.pids(host):
            with contextlib.suppress(OSError):
                variables = b"\0" + Path(f"/proc/{pid}/environ").read_bytes()
                if b"\0PMI_RANK=" in variables or b"\0PMIX_RANK=" in variables:
                    found.append(pid)
        return found

    def kill(self, host: int, only_ranks: bool = True) -> None:
        """Kills a host's ranks, or else all its processes, the launcher's daemon among them."""
        for pid in self.ranks(host) if only_ranks else self.pids(host):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def close(self) -> None:
        for host, holder in enumerate(self._holders):
            while holder.poll() is None and self.pids(host):
                self.kill(host, only_ranks=False)
                time.sleep(0.01)
        while self._holders:
            self._holders.pop().communicate()
        self._folder.cleanup()

    def __exit__(self, *_: object) -> None:
        self.close()


def measured_rate(launcher: Launcher, size: int) -> float:
    """Returns the bits a second that two ranks send each way, when they exchange some bytes."""
    done = launcher.run(sys.executable, "-c", _EXCHANGE, size, timeout=120)
    if done.returncode:
        raise OSError(done.stderr)
    return float(done.stdout)


def main() -> None:
    argparse.ArgumentParser(description=__doc__.partition("\n")[0]).parse_args()
    for mpi in MPIS:
        print(f"{mpi}, one host: {measured_rate(on_this_host(mpi, 2), 32 << 20) / 1e9:.3f} Gbit/s")
        with Hosts(2) as hosts:
            for rate in (None, 1e9, 1e8):
                hosts.limit(rate)
                measured = measured_rate(hosts.launcher(mpi), int((rate or 1e9) / 16))
                limit = f"a limit of {rate / 1e9:g}" if rate else "no limit"
                print(f"{mpi}, two hosts, {limit}: {measured / 1e9:.3f} Gbit/s")


if __name__ == "__main__":
    main()
