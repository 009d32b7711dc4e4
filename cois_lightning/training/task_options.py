"""Construct the LightningModule of `model.task`, with the options in `model.task_options`."""

import inspect
from annotationlib import Format

from torch import nn

from cois_lightning.config import specs
from cois_lightning.config.schema import Config
from cois_lightning.errors import UserError, make_unknown_choice_error
from cois_lightning.models.sentiment import SentimentModel
from cois_lightning.tasks.arguments import get_optimizer_keywords
from cois_lightning.tasks.classifier import ClassifierTask


def build_classifier_task(config: Config, model: SentimentModel, loss: nn.Module) -> ClassifierTask:
    """Construct the run's task around a built model.

    Args:
        config: The run's configuration.
        model: The untrained model.
        loss: The loss module.

    Returns:
        An instance of `model.task`.

    Raises:
        UserError: If `model.task` is not a classifier task, or does not accept the arguments.
    """
    task_spec = {"_target_": config.model.task, **config.model.task_options}
    task_class = specs.resolve_target({"_target_": config.model.task})
    if not (isinstance(task_class, type) and issubclass(task_class, ClassifierTask)):
        raise UserError(
            f"model.task is {config.model.task}, and must subclass TransferTask or CoisTask."
        )
    option_names = _list_custom_options(task_class)
    for name in config.model.task_options:
        if not option_names:
            raise UserError(
                f"model.task_options has {name!r}, and {task_class.__name__} has no options of its "
                "own. Set model.task to a subclass whose constructor takes it."
            )
        if name not in option_names:
            raise make_unknown_choice_error(f"{task_class.__name__} option", name, option_names)
    keywords = {"model": model, "loss": loss, "seed": config.seed}
    keywords |= get_optimizer_keywords(config.recipe)
    try:
        signature = inspect.signature(task_class, annotation_format=Format.FORWARDREF)
        signature.bind(**keywords, **config.model.task_options)
    except TypeError as error:
        raise UserError(
            f"Can't construct {config.model.task}: {error}. Set its own options with "
            "+model.task_options.NAME=VALUE, and have it pass **kwargs to super().__init__."
        ) from error
    return specs.instantiate(task_spec, **keywords)


def _list_custom_options(task_class: type) -> list[str]:
    """Return the constructor's keywords that the user's subclasses of `ClassifierTask` add."""
    names: dict[str, None] = {}
    for cls in task_class.__mro__:
        if cls.__module__ == ClassifierTask.__module__:
            break
        if "__init__" not in vars(cls):
            continue
        signature = inspect.signature(cls, annotation_format=Format.FORWARDREF)
        for name, parameter in signature.parameters.items():
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                names[name] = None
    return list(names)
