"""Resolve the keywords of a task's constructor through `conf/`, and select those to store."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from cois_lightning.config.composition import compose_config
from cois_lightning.config.schema import Config, OptimizationConfig
from cois_lightning.errors import UserError, make_unknown_choice_error

OMITTED_ARGUMENT = "<not saved>"
"""What a checkpoint's hyperparameters hold in place of a module."""

OPTIMIZER_KEYWORDS = ("optimizer", "lr", "head_lr", "weight_decay", "schedule", "layer_decay")
"""The options of a recipe that `Task` takes. The others configure the model or the Trainer."""


class RecipeOptions(TypedDict, total=False):
    """The keywords of a task that replace values of its recipe.

    Attributes:
        optimizer: `sgd` or `adamw`.
        lr: The learning rate of pretrained layers and, without `head_lr`, of all layers.
        head_lr: The learning rate of newly initialized layers. With None they use `lr`.
        weight_decay: The weight decay coefficient.
        schedule: `constant`, or `cosine` over the Trainer's `max_epochs` or `max_steps`.
        layer_decay: The factor by which `lr` shrinks from each layer to the one before it.
        train_from: The first pretrained layer to train: a layer's name, `all` or `none`.
        dropout: The dropout probability of a classifier's head.
        lora_rank: The rank of LoRA adapters, which a classifier trains in place of the weights of
            the encoder's trainable blocks.
    """

    optimizer: str
    lr: float
    head_lr: float | None
    weight_decay: float
    schedule: str
    layer_decay: float | None
    train_from: str
    dropout: float
    lora_rank: int | None


def compose_task_config(
    choices: Mapping[str, object],
    recipe_options: Mapping[str, object],
    overrides: Sequence[str],
    recipe_key: str = "recipe",
) -> Config:
    """Compose the configuration that a task's keywords describe.

    Args:
        choices: The keywords that may name a choice, by config group.
        recipe_options: The keywords of `RecipeOptions`.
        overrides: Further overrides, as on the command line.
        recipe_key: The section that `recipe_options` apply to.

    Raises:
        UserError: If a keyword is unknown or invalid.
    """
    recipe_overrides = []
    for name, value in recipe_options.items():
        if name not in RecipeOptions.__optional_keys__:
            raise make_unknown_choice_error("task option", name, RecipeOptions.__annotations__)
        if name == "head_lr" and value is None:
            continue
        recipe_overrides.append(f"{recipe_key}.{name}={'null' if value is None else value}")
    return compose_config(choices, [*overrides, *recipe_overrides])


def check_not_omitted(arguments: Mapping[str, object]) -> None:
    """Raise a `UserError` if one of a constructor's `arguments` is `OMITTED_ARGUMENT`."""
    for name, value in arguments.items():
        if isinstance(value, str) and value == OMITTED_ARGUMENT:
            raise UserError(
                f"The checkpoint's `{name}` was a module, of which it has only the weights. "
                f"Pass a new one: load_from_checkpoint(path, {name}=...)."
            )


def get_optimizer_keywords(optimization: OptimizationConfig) -> dict[str, Any]:
    """Return the values of `OPTIMIZER_KEYWORDS` in a recipe."""
    return {name: getattr(optimization, name) for name in OPTIMIZER_KEYWORDS}


def merge_optimizer_keywords(
    optimization: OptimizationConfig, recipe_options: Mapping[str, object], overrides: Sequence[str]
) -> dict[str, Any]:
    """Return the optimizer keywords of a task, in which a lone `lr` applies to all layers.

    Args:
        optimization: The recipe, with `recipe_options` and `overrides` applied.
        recipe_options: The keywords of `RecipeOptions` that the user passed.
        overrides: The further overrides that the user passed.
    """
    keywords = get_optimizer_keywords(optimization)
    has_override = any(".head_lr=" in override for override in overrides)
    has_head_lr = has_override or recipe_options.get("head_lr") is not None
    if not has_head_lr and recipe_options.keys() & {"lr", "head_lr"}:
        keywords["head_lr"] = None
    return keywords


def is_plain_data(value: object) -> bool:
    """Return whether `value` has only scalars, lists and dicts, as `weights_only` loading needs."""
    if isinstance(value, dict):
        return all(map(is_plain_data, value.items()))
    if isinstance(value, list | tuple):
        return all(map(is_plain_data, value))
    return value is None or type(value) in (bool, int, float, str)
