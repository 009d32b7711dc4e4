"""The tutorial in docs/extending.md runs as written."""

import os
import re
import subprocess
import sys

from safetensors.torch import load_file

from cois_lightning.cli import main
from tests.helpers.forkserver import fork_cli, join_process, share_forkserver_with_sweeps
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.training import RunFiles
from tests.helpers.tutorials import write_tutorial_files


def run_python(working_directory, *args):
    """Run Python in a child process, assert that it succeeds, and return its standard output."""
    process = subprocess.run(
        [sys.executable, *args],
        cwd=working_directory,
        env=os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_tutorial_trains_reports_and_loads_custom_components(tmp_path, monkeypatch):
    page = write_tutorial_files(tmp_path)
    commands = re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].splitlines()
    # With -P, as with the installed command, sys.path lacks the working directory.
    run_python(tmp_path, "-P", "-m", "cois_lightning", *commands[0].split()[1:])
    # The other commands use the fork server, which saves each the import of torch.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    with share_forkserver_with_sweeps():
        for command in commands[1:]:
            args = command.split()[1:]
            if "-m" in args:  # a forked sweep would start another fork server
                assert main(args) == 0
            else:
                log_path = tmp_path / "command.log"
                assert join_process(fork_cli(args, log_path)) == 0, log_path.read_text()

    report_table = RunFiles(tmp_path / "report").read_text("table.csv")
    for component_name in ("MeanFusion", "NearestMean", "one_box", "one_layer"):
        assert component_name in report_table

    detector_run = RunFiles(tmp_path / "study/fusion=concatenation")
    stages = [row["stage"] for row in detector_run.read_table("history.csv")]
    assert stages == ["detector", "classifier", "classifier"]
    assert len(detector_run.read_table("regions.csv")) == 8

    fitted_head_run = RunFiles(tmp_path / "study/head=nearest")
    assert fitted_head_run.read_table("history.csv") == []
    assert load_file(fitted_head_run.directory / "model/weights.safetensors")["head.means"].any()

    load_script = re.search(r"## 4\. .*?```python\n(.*?)```", page, re.DOTALL)[1]
    assert run_python(tmp_path, "-c", load_script).count("'positive': ") == 3
