"""The manual's generated tables, links and imports agree with the repository."""

import ast
import re
import textwrap

import pytest

from experiments.update_docs import fill_tables
from tests.helpers.paths import REPOSITORY_ROOT

PAGE_PATHS = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]


@pytest.fixture(params=PAGE_PATHS, ids=lambda path: path.name)
def page_path(request):
    """The path of each Markdown page."""
    return request.param


def iter_import_statements(page):
    """Yield the source of each import statement in the Python blocks of Markdown text."""
    for block in re.findall(r"```py(?:thon)?\n(.*?)```", page, re.DOTALL):
        for node in ast.walk(ast.parse(textwrap.dedent(block))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                yield ast.unparse(node)


def test_generated_tables_match_their_csv_files(page_path):
    page = page_path.read_text(encoding="utf-8")
    assert fill_tables(page) == page


def test_relative_links_point_to_existing_files(page_path):
    page = page_path.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", page):
        assert (page_path.parent / target).exists(), target


def test_imports_in_python_blocks_succeed():
    statements = {
        statement
        for path in PAGE_PATHS
        for statement in iter_import_statements(path.read_text(encoding="utf-8"))
    }
    assert "from cois_lightning import load" in statements
    for statement in sorted(statements):
        exec(statement, {})
