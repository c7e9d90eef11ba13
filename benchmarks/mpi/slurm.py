"""A real Slurm whose nodes are the namespaces of ``hosts.py``.

Its configuration, key, sockets and state lie in the hosts' temporary folder, and its ports in their
namespaces, so it meets no other Slurm on this machine. It needs Debian's slurm-wlm and munge.
"""

import os
import shutil
import time

from benchmarks.mpi.hosts import SYSTEM_PATH, Hosts, Launcher, environment_for, why_no_hosts

PMI_PLUGINS = {"mpich": "pmi2", "openmpi": "pmix"}
"""The value of ``srun --mpi`` that each MPI library understands."""
_SECONDS_TO_START = 60
_CONFIGURATION = """
ClusterName=tilewright
SlurmctldHost={controller}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
TmpFS={folder}/%n
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
NodeName={nodes} CPUs={cpus}
PartitionName=all Nodes=ALL Default=YES
"""


def why_no_slurm() -> str:
    """Returns what keeps this process from starting Slurm, or nothing."""
    tools = ("munged", "slurmctld", "slurmd", "srun")
    missing = [tool for tool in tools if not shutil.which(tool, path=SYSTEM_PATH)]
    return f"needs {', '.join(missing)}" if missing else why_no_hosts()


class Slurm(Hosts):
    """Hosts that each run slurmd, and claim ``cpus`` CPUs. Host 0 runs the controller too."""

    def __init__(self, count: int = 2, cpus: int = 2, rate: float | None = None) -> None:
        super().__init__(count, rate)
        try:
            self._start_daemons(cpus)
        except BaseException:
            self.close()
            raise

    def _start_daemons(self, cpus: int) -> None:
        folder, nodes = self.folder, ",".join(self.names)
        (folder / "slurm.conf").write_text(
            _CONFIGURATION.format(controller=self.names[0], folder=folder, nodes=nodes, cpus=cpus)
        )
        # No plugin here uses control groups, but slurmd stops if it cannot tell their version.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        # munged wants its socket where all users can reach it, but this one serves only root.
        daemons = [(0, ["munged", "--force", f"--socket={folder}/munge.socket", *files])]
        daemons += [(0, ["slurmctld"]), *((host, ["slurmd"]) for host in range(len(self.names)))]
        variables = {"PATH": SYSTEM_PATH, "SLURM_CONF": str(folder / "slurm.conf")}
        for host, daemon in daemons:
            if (started := Launcher(self.on(host), variables).run(*daemon)).returncode:
                raise self._failure(started.stderr)
        deadline, states = time.monotonic() + _SECONDS_TO_START, self.command("mpich", "sinfo")
        while states.run("-hNo", "%t").stdout.split() != ["idle"] * len(self.names):
            if time.monotonic() > deadline:
                raise self._failure("its nodes are not idle.")
            time.sleep(0.1)

    def _failure(self, cause: str) -> OSError:
        logs = "".join(log.read_text() for log in self.folder.glob("slurm*.log"))
        return OSError(f"Slurm did not start: {cause}\n{logs}")

    def command(self, mpi: str, *words: str) -> Launcher:
        """Returns a command of Slurm's, such as ``srun -n 2``, whose tasks load the given MPI."""
        own = {"SLURM_CONF": str(self.folder / "slurm.conf"), "UCX_TLS": "tcp,self"}
        return Launcher([*self.on(0), *words], environment_for(mpi) | own)
