"""Fixtures of the report tests."""

import pytest

from tests.helpers.reports import ReportBuilder


@pytest.fixture
def builder(tmp_path, small_run):
    """A `ReportBuilder` without runs, whose template is `small_run`."""
    return ReportBuilder(tmp_path, small_run)
