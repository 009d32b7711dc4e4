"""Building objects from the dictionaries of a configuration."""

import pytest
import torch

from cois_lightning.config import specs


def test_positional_arguments_are_passed():
    assert specs.instantiate({"_target_": "builtins.set", "_args_": [[0, 1]]}) == {0, 1}


@pytest.mark.parametrize("name", ["torch.tanh", "torch.nn.functional.tanh"])
def test_partial_spec_is_not_evaluated_before_instantiation(name):
    spec = {"activation": {"_target_": name, "_partial_": True}}
    assert specs.evaluate_function_specs(spec) == spec
    assert specs.instantiate(spec)["activation"](torch.zeros(1)).item() == 0
