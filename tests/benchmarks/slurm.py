"""Runs the shipped sbatch script under a real one-machine SLURM: pre-empted once, and requeued by itself once.

It needs root, and Debian's slurmctld, slurmd, slurm-client and munge on the PATH, with `plfed`. The daemons live in a
network namespace that has loopback alone, and keep their files in a temporary folder.

    python tests/benchmarks/slurm.py
"""

import csv
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[2] / "configs" / "slurm" / "fit.sbatch"
ROUNDS = 300
CONFIG = """
ClusterName=loopback
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=10
PluginDir={plugins}
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
# Holds the run back while the file `slow` exists, so that the scheduler has time to act.
PAUSE = """
import os, time
from plfed.callbacks import Callback

class Pause(Callback):
    def on_round_end(self, trainer, metrics):
        time.sleep(os.path.exists("slow"))
"""


def say(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def wait_until(what, condition):
    deadline = time.monotonic() + 300
    while not condition():
        if time.monotonic() > deadline:
            logs = "\n".join(f"{path}:\n{path.read_text()[-3000:]}" for path in Path().glob("*.out"))
            sys.exit(f"Gave up waiting until {what}.\n{logs}")
        time.sleep(0.5)
    print(f"{time.strftime('%X')} {what}", flush=True)


def start_cluster(home, stack):
    def daemon(*command):
        output = stack.enter_context(Path(f"{command[0]}.out").open("w"))  # noqa: SIM115
        stack.callback(stack.enter_context(subprocess.Popen(command, stdout=output, stderr=output)).terminate)

    plugins = next(Path(shutil.which("slurmd")).parents[1].glob("lib/*/slurm-wlm"))
    Path("slurm.conf").write_text(CONFIG.format(host=socket.gethostname().split(".")[0], home=home, plugins=plugins))
    Path("cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    os.environ["SLURM_CONF"] = f"{home}/slurm.conf"
    Path("munge.key-file").write_bytes(os.urandom(128))
    Path("munge.key-file").chmod(0o600)
    files = [f"--{name}={home}/munge.{name}" for name in ("socket", "key-file", "pid-file", "seed-file")]
    daemon("munged", "--foreground", *files)
    wait_until("munge is up", Path("munge.socket").exists)
    daemon("slurmctld", "-D")
    daemon("slurmd", "-D", "-d", shutil.which("slurmstepd"))
    wait_until("the node is idle", lambda: "idle" in subprocess.getoutput("sinfo -h"))
    stack.callback(wait_until, "the queue is empty", lambda: not say("squeue", "-h"))
    stack.callback(say, "scancel", "--user=root")


class Job:
    def __init__(self):
        options = ["--algorithm=Ditto", f"--trainer.max_rounds={ROUNDS}", "--trainer.participation=0.1"]
        self.id = say("sbatch", "--parsable", "fit.sbatch", *options, "--trainer.callbacks=pause.Pause")

    def shows(self, text):
        return text in say("scontrol", "show", "job", self.id)

    def update(self, setting):
        say("scontrol", "update", f"JobId={self.id}", setting)

    @property
    def output(self):
        return path.read_text() if (path := Path(f"slurm-{self.id}.out")).exists() else ""

    def wait_for_training(self, attempt):
        wait_until(f"attempt {attempt} trains", lambda: self.output.count("Run folder") == attempt)
        time.sleep(4)

    def results(self):
        """The rows of metrics.csv without their timings, and the clients' final scores."""
        wait_until(f"job {self.id} is complete", lambda: self.shows("JobState=COMPLETED"))
        folder = Path(self.output.partition("Run folder: ")[2].split()[0])
        with (folder / "metrics.csv").open() as file:
            return [row | {"seconds": None} for row in csv.DictReader(file)], (folder / "clients.csv").read_text()


def main():
    Path("fit.sbatch").write_text(SCRIPT.read_text().replace("YOUR_ACCOUNT", "research"))
    Path("pause.py").write_text(PAUSE)
    Path("slow").touch()
    job = Job()
    job.wait_for_training(1)
    say("sbatch", "--partition=urgent", "--ntasks=2", "--wrap=sleep 1")
    wait_until("the job is pre-empted", lambda: job.shows("Restarts=1"))
    job.wait_for_training(2)
    job.update("TimeLimit=2")  # Its end is now near enough for SLURM to send the script's signal.
    wait_until("the job has requeued itself", lambda: job.shows("Restarts=2"))
    job.update("TimeLimit=60")
    Path("slow").unlink()
    found = job.results()
    print(job.output)
    assert job.output.count("Stopped after round") == 2 and "Requeuing SLURM job" in job.output
    assert [int(row["round"]) for row in found[0]] == list(range(1, ROUNDS + 1))
    assert found == Job().results()
    print("The requeued job's losses and scores equal an unbroken job's, digit for digit.")


if __name__ == "__main__":
    if sys.argv[1:] != ["inside"]:
        # SLURM resolves no address unless the machine has one besides 127.0.0.1.
        network = 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && exec "$@"'
        os.execvp("unshare", ["unshare", "--net", "sh", "-c", network, "sh", sys.executable, __file__, "inside"])
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as daemons:
        os.chdir(scratch)
        os.chmod(scratch, 0o755)
        start_cluster(scratch, daemons)
        main()
