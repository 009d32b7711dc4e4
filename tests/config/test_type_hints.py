"""Options are checked against the type hints of a user's class."""

import pytest
from torch import nn

from cois_lightning.config import specs
from cois_lightning.errors import UserError

SPEC = {"_target_": f"{__name__}.HeadWithUnresolvableHint", "width": 3}


class HeadWithUnresolvableHint(nn.Linear):
    """A head with a type hint whose name would be imported under `TYPE_CHECKING`."""

    def __init__(self, width: OnlyForTypeCheckers, classes: int):  # noqa: F821
        super().__init__(width, classes)


def test_unresolvable_hint_is_ignored():
    assert specs.instantiate(SPEC | {"classes": 2}).weight.shape == (2, 3)


def test_resolvable_hint_is_checked_despite_unresolvable_one():
    with pytest.raises(UserError, match="classes is 'two'"):
        specs.instantiate(SPEC | {"classes": "two"})
