"""The groups that `cois summarize --by` forms."""

import numpy as np
import pytest

from tests.helpers.summaries import POST_COUNT


def list_groups(posts, values):
    """Summarize by a column that repeats `values`, and return the group names in order."""
    posts.set_column("account", np.resize(values, POST_COUNT))
    return [row["group"] for row in posts.summarize("--by", "account")[3::3]]


def test_only_case_and_surrounding_spaces_merge_groups(posts):
    values = ["John Smith", "john_smith", " JOHN SMITH ", "x2", "x²", "(blank)", ""]
    expected = ["(blank) (account)", "John Smith", "john_smith", "x2", "x²", "(blank)"]
    assert list_groups(posts, values) == expected


def test_long_ids_stay_distinct_and_sort_exactly(posts):
    ids = [-1700000000000000002, -1700000000000000001, 10**18 - 1, 10**18, 10**18 + 1]
    expected = list(map(str, ids))
    assert list_groups(posts, expected[::-1]) == expected


@pytest.mark.parametrize(
    ("grouping", "message"),
    [
        ("acount", "Did you mean 'account'"),
        ("posted:months", "Did you mean 'month'"),
        ("account:month", "is not a date"),
    ],
)
def test_invalid_grouping_is_rejected(posts, capsys, grouping, message):
    assert message in posts.summarize_expecting_error(capsys, "--by", grouping)
