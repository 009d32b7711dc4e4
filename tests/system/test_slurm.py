"""Jobs resume after SLURM requeues them, on a private cluster of two nodes on loopback."""

import json
import os
import shutil
import subprocess

import pytest

from tests.helpers.ports import find_free_port
from tests.helpers.processes import make_pause_overrides, start_cli, wait_for_exit, wait_until
from tests.helpers.training import SMALL_DEMO_OVERRIDES, RunFiles

NODE_NAMES = ("127.0.0.1", "127.0.0.2")
LAUNCHER_OVERRIDES = (
    "hydra/launcher=slurm",
    "hydra.launcher.gpus_per_node=null",
    "hydra.launcher.cpus_per_task=1",
)


def write_slurm_config(directory):
    """Write a slurm.conf that keeps all state in `directory`, and return its path."""
    path = directory / "slurm.conf"
    path.write_text(f"""
        ClusterName=test
        SlurmctldHost=localhost
        SlurmctldPort={find_free_port()}
        SlurmUser=root
        AuthInfo=socket={directory}/socket,cred_expire=5
        StateSaveLocation={directory}/state
        SlurmdSpoolDir={directory}/spool-%n
        SlurmctldPidFile={directory}/slurmctld.pid
        SlurmdPidFile={directory}/slurmd-%n.pid
        ProctrackType=proctrack/linuxproc
        SlurmdParameters=config_overrides
        SchedulerParameters=sched_interval=1,batch_sched_delay=0
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU
        MailProg=/bin/true
        KillWait=3
        NodeName={NODE_NAMES[0]} CPUs=2 RealMemory=64000 Port={find_free_port()}
        NodeName={NODE_NAMES[1]} CPUs=2 RealMemory=64000 Port={find_free_port()}
        PartitionName=all Nodes=ALL Default=YES State=UP
    """)
    return path


@pytest.fixture
def slurm_environment(tmp_path_factory):
    """The environment variables that select a running cluster, whose nodes are this machine."""
    if not all(map(shutil.which, ("munged", "slurmctld", "slurmd"))) or os.geteuid() != 0:
        pytest.skip("SLURM requires root, and Debian's slurmctld, slurmd and munge")
    directory = tmp_path_factory.mktemp("s")  # a socket's path is limited to 107 bytes
    (directory / "key").write_bytes(os.urandom(64))
    environment = {"SLURM_CONF": str(write_slurm_config(directory))}
    munge_options = [
        f"--socket={directory}/socket",
        f"--key-file={directory}/key",
        f"--pid-file={directory}/pid",
        f"--seed-file={directory}/seed",
    ]
    commands = [
        ["munged", "-Ff", *munge_options],
        ["slurmctld", "-D"],
        *(["slurmd", "-D", "-N", name] for name in NODE_NAMES),
    ]
    daemons = []
    with (directory / "log").open("w") as log_file:
        for command in commands:
            daemons.append(subprocess.Popen(command, env=os.environ | environment, stderr=log_file))
            wait_until((directory / "socket").exists, daemons[0])
    yield environment
    subprocess.run(["scancel", "--me", "--signal=KILL", "--full"], env=os.environ | environment)
    for daemon in reversed(daemons):
        daemon.terminate()
        daemon.wait()


def start_paused_sweep(directory, slurm_environment, *overrides):
    """Submit a sweep into `directory`/out, and return its process once a job has paused."""
    pid_path = directory / "pid"
    process = start_cli(
        "train",
        "-m",
        *SMALL_DEMO_OVERRIDES,
        *make_pause_overrides(pid_path),
        *LAUNCHER_OVERRIDES,
        *overrides,
        f"out={directory / 'out'}",
        **slurm_environment,
    )
    wait_until(pid_path.exists, process)
    return process


def test_timed_out_job_resumes_in_same_run(slurm_environment, uninterrupted_run, tmp_path):
    overrides = ("logger=offline", "recipe.head_lr=0.01,-1")
    process = start_paused_sweep(tmp_path, slurm_environment, *overrides)
    # SLURM sends SIGUSR2 two minutes before a job's time limit.
    command = ["scancel", "--me", "--signal=USR2"]
    subprocess.run(command, env=os.environ | slurm_environment, check=True)
    status, output = wait_for_exit(process)
    assert status == 2, output
    assert "1 of 2 jobs failed" in output

    run = RunFiles(tmp_path / "out/recipe.head_lr=0.01")
    expected = uninterrupted_run.positive_probabilities
    assert run.positive_probabilities == pytest.approx(expected, abs=1e-5)
    wandb_directories = run.directory.glob("wandb/offline-run-*")
    wandb_ids = [path.name.rpartition("-")[2] for path in wandb_directories]
    run_id = json.loads(run.read_text(".hydra/run.json"))["id"]
    assert wandb_ids == [run_id, run_id]


def test_preempted_two_node_job_resumes(slurm_environment, uninterrupted_run, tmp_path):
    process = start_paused_sweep(tmp_path, slurm_environment, "trainer.num_nodes=2")
    subprocess.run(["scontrol", "requeue", "1"], env=os.environ | slurm_environment, check=True)
    status, output = wait_for_exit(process)
    assert status == 0, output

    run = RunFiles(tmp_path / "out/run")
    assert run.metrics["processes"] == 2
    expected = uninterrupted_run.positive_probabilities
    assert run.positive_probabilities == pytest.approx(expected, abs=0.01)
