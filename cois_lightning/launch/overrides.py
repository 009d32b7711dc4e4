"""Adapt command-line overrides to Hydra's grammar, and shorten Hydra's error messages."""

import re
from collections.abc import Iterator
from difflib import get_close_matches

import yaml
from omegaconf.errors import OmegaConfBaseException

from cois_lightning.config.config_directory import CONFIG_DIRECTORY
from cois_lightning.errors import make_unknown_choice_error

SWEEP_FLAGS = ("-m", "--multirun", "hydra.mode=MULTIRUN")
"""The command-line arguments that make a command a sweep."""

# The options whose values are paths or column names, which may contain any character.
_FREE_TEXT_KEY_PATTERN = re.compile(
    r"^out$|\.(root|file|init|boxes|weights|labels|concepts|outputs|pairs|\w+_columns?)$"
)
# The backslashes before a single quote or the end of the text.
_ESCAPE_PATTERN = re.compile(r"(\\*)('|$)")


def normalize_override(argument: str, is_sweep: bool) -> str:
    """Rewrite a command-line argument that Hydra would reject or misread.

    It expands `pooling=[...]`, translates `trainer.max_epochs`, and quotes paths and column names.

    Args:
        argument: One command-line argument.
        is_sweep: Whether commas separate the values of a sweep.

    Returns:
        The equivalent override, or `argument` if it needs no change.
    """
    key, _, value = argument.partition("=")
    if key == "pooling" and value.startswith("["):
        return f"pooling.grids={value}"
    if key.lstrip("+") == "trainer.max_epochs":
        return f"recipe.epochs={value}"
    if not _FREE_TEXT_KEY_PATTERN.search(key) or value in ("", "null"):
        return argument
    is_quoted = value.startswith(("'", '"'))
    is_swept = is_sweep and "," in value and key != "out"
    if is_quoted or is_swept:
        return argument
    return f"{key}={quote_override_value(value)}"


def quote_override_value(text: str) -> str:
    """Quote `text` for Hydra, so that it may contain commas, brackets, accents and backslashes."""

    def escape(match: re.Match[str]) -> str:
        """Double the backslashes, and escape the quote that follows them."""
        backslashes, quote = match.groups()
        return 2 * backslashes + quote.replace("'", "\\'")

    return f"'{_ESCAPE_PATTERN.sub(escape, text)}'"


def get_override_key(override: str) -> str:
    """Return the key of `override`, without its value or a `+` or `~` prefix."""
    return override.partition("=")[0].lstrip("+~")


def format_config_error(error: BaseException) -> str:
    """Format an error of Hydra or OmegaConf for the user.

    Args:
        error: The error. One of any other type keeps its message.

    Returns:
        A short message that names the option, and suggests a similar one where possible.
    """
    message = str(error).partition("Config search path")[0].strip()
    if match := re.match(r"Could not override '(.+?)'", message):
        return _format_unknown_option(match[1])
    if "Could not find 'hydra/sweeper/optuna'" in message:
        return (
            "A search needs hydra-optuna-sweeper, which is not installed. "
            'In the repository, run: pip install ".[search]"'
        )
    if message.startswith("BasicSweeper does not support sweep type"):
        return (
            "interval(...) needs a search. Add hydra/sweeper=optuna and leave search_trials unset, "
            "or list the values with commas."
        )
    if match := re.search(r"Could not find '(.+)/(.+?)'", message):
        group, choice = match.groups()
        choices = sorted(path.stem for path in (CONFIG_DIRECTORY / group).glob("[!_]*.yaml"))
        unknown_choice = make_unknown_choice_error(group, choice, choices)
        return f"{unknown_choice}\nA choice of your own needs --config-dir."
    if "Interpolation key 'encoder.weights' not found" in message:
        return (
            "This head needs the text encoder in encoder.weights, an option that this encoder "
            "lacks. Use encoder=siglip2_base, or a head without text prompts, such as head=linear."
        )
    cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
    if isinstance(cause, OmegaConfBaseException):
        return f"{cause.full_key}: {str(cause).splitlines()[0]}"
    if match := re.search(r"In '(.+?)': ConfigKeyError.*full_key: (\S+)", message, re.DOTALL):
        config_name, key = match.groups()
        return f"{config_name} sets '{key}', which is not an option."
    return message


def _format_unknown_option(key: str) -> str:
    """Return the message for an override of a key that the configuration lacks."""
    similar_keys = get_close_matches(key, sorted(_collect_option_keys()), n=1)
    hint = ""
    if similar_keys and similar_keys[0] != key:
        hint = f" Did you mean '{similar_keys[0]}'?"
    return f"This configuration has no option '{key}'.{hint} `--cfg job` lists them."


def _collect_option_keys() -> set[str]:
    """Return the name of every config group, and the dotted key of every option in `conf/`."""
    keys = {"+experiment"}
    for path in CONFIG_DIRECTORY.rglob("*.yaml"):
        prefix = "".join(f"{group}." for group in path.relative_to(CONFIG_DIRECTORY).parts[:-1])
        content = yaml.load(path.read_bytes(), yaml.CSafeLoader)
        keys.add(prefix.removesuffix("."))
        keys.update(_iter_dotted_keys(content, prefix))
    return {key for key in keys if not key.startswith("experiment")}


def _iter_dotted_keys(node: object, prefix: str) -> Iterator[str]:
    """Yield the dotted key of every entry in nested dicts."""
    if isinstance(node, dict):
        for name, value in node.items():
            yield prefix + name
            yield from _iter_dotted_keys(value, f"{prefix}{name}.")
