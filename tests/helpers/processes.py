"""Run `cois` in a child process, and pause its training at a known step."""

import os
import subprocess
import sys
import time
from pathlib import Path

from cois_lightning.storage.atomic import write_atomically
from cois_lightning.tasks.losses import CrossEntropy
from tests.helpers.paths import REPOSITORY_ROOT


def start_cli(*args, **environment):
    """Start `cois` in a process that can import the `tests` package."""
    default_environment = {"PYTHONPATH": str(REPOSITORY_ROOT), "OMP_NUM_THREADS": "1"}
    inherited_environment = dict(os.environ)
    # An earlier test's W&B service would outlive a killed child, and keep its run ID in use.
    inherited_environment.pop("WANDB_SERVICE", None)
    return subprocess.Popen(
        [sys.executable, "-m", "cois_lightning", *args],
        env=inherited_environment | default_environment | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_exit(process):
    """Return the exit status of `process`, and the output of it and its children."""
    try:
        output = process.communicate(timeout=240)[0]
    finally:
        process.kill()
    return process.returncode, output


def wait_until(condition, process):
    """Return the first truthy value of `condition()`; fail if `process` exits before that."""
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


class PausingLoss(CrossEntropy):
    """Write the process id to `pid_path` in step 7 and sleep, unless that file exists."""

    def __init__(self, votes, pid_path):
        super().__init__(votes)
        self.pid_path = Path(pid_path)
        self.step_count = 0

    def forward(self, logits, batch):
        if self.training:
            self.step_count += 1
        if self.step_count == 7 and not self.pid_path.exists():
            with write_atomically(self.pid_path) as temp_path:
                temp_path.write_text(str(os.getpid()))
            time.sleep(200)
        return super().forward(logits, batch)


def make_pause_overrides(pid_path):
    """Return the overrides of a run of eight one-step epochs that uses `PausingLoss`."""
    return (
        "model=transfer",
        "recipe.epochs=8",
        "checkpoint_minutes=0",
        f"loss._target_={__name__}.PausingLoss",
        f"+loss.pid_path='{pid_path}'",
    )
