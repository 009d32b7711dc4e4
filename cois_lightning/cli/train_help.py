"""The output of `cois train --help`."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from cois_lightning.config.config_directory import CONFIG_DIRECTORY

_LEADING_GROUPS = ("experiment", "model", "data", "split")
_CHOICE_COLUMN_WIDTH = 23
# A comment line other than a Hydra directive, such as `# @package _global_`.
_COMMENT_PATTERN = re.compile(r"^# (?!@)(.*)", re.MULTILINE)


def format_train_help(arguments: Sequence[str]) -> str:
    """Format the help text, followed by the choices of every config group.

    The first comment in a choice's YAML file is its description.

    Args:
        arguments: The command-line arguments. The choices in their `--config-dir` are included.

    Returns:
        The text, ending in a newline.
    """
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--config-dir", "-cd")
    options, _ = parser.parse_known_args(arguments)
    config_directories = [CONFIG_DIRECTORY]
    if options.config_dir:
        config_directories.append(Path(options.config_dir))

    text = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8")
    for group, descriptions in _read_choice_descriptions(config_directories).items():
        prefix = "+" if group == "experiment" else ""
        text += f"\n{prefix}{group}=\n"
        for choice, description in descriptions.items():
            text += f"  {choice:<{_CHOICE_COLUMN_WIDTH}} {description}\n"
    return text


def _read_choice_descriptions(config_directories: Sequence[Path]) -> dict[str, dict[str, str]]:
    """Return the first comment of each YAML file, by config group and choice."""
    groups: dict[str, dict[str, str]] = {group: {} for group in _LEADING_GROUPS}
    for config_directory in config_directories:
        for path in sorted(config_directory.glob("*/**/*.yaml")):
            match = _COMMENT_PATTERN.search(path.read_text("utf-8", "replace"))
            group = path.parent.relative_to(config_directory).as_posix()
            groups.setdefault(group, {})[path.stem] = match[1] if match else ""
    return groups
