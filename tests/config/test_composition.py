"""Hydra composes and resolves every choice in conf/, and every row of every study."""

import pytest

from cois_lightning.cli import main
from cois_lightning.config.config_directory import CONFIG_DIRECTORY
from experiments.studies import STUDIES

FAST_COMMAND = "+experiment=demo"


def list_choice_overrides():
    """Return the override that selects each file in a config group."""
    overrides = []
    for path in sorted(CONFIG_DIRECTORY.glob("*/**/*.yaml")):
        group = path.parent.relative_to(CONFIG_DIRECTORY).as_posix()
        prefix = "+" if group == "experiment" else ""
        overrides.append(f"{prefix}{group}={path.stem}")
    return overrides


def list_study_commands():
    """Return the space-separated overrides of each study row, without the swept seeds."""
    commands = []
    for study in STUDIES.values():
        for row in study.rows.values():
            overrides = f"{study.common} {row}".split()
            commands.append(" ".join(override for override in overrides if "seed=" not in override))
    return commands


def list_cases():
    """Return each distinct command. All but `FAST_COMMAND` are marked slow."""
    return [
        pytest.param(command, id=command, marks=() if command == FAST_COMMAND else pytest.mark.slow)
        for command in dict.fromkeys([*list_choice_overrides(), *list_study_commands()])
    ]


@pytest.mark.parametrize("command", list_cases())
def test_configuration_composes_and_resolves(command, capsys):
    assert main(["train", *command.split(), "--cfg", "job", "--resolve"]) == 0
    assert "recipe:" in capsys.readouterr().out
