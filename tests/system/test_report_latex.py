"""The LaTeX tables and the PDF figures of a report and of a summary compile."""

import shutil
import subprocess

import pytest

from tests.helpers.pages import UNSAFE_TEXT
from tests.helpers.reports import write_sweep_report
from tests.helpers.summaries import POST_COUNT, ScoredPosts

pytestmark = pytest.mark.skipif(not shutil.which("pdflatex"), reason="no pdflatex is on PATH")


def assert_files_compile(directory, packages):
    """Compile a document with a page for each table and, with graphicx, for each figure."""
    commands = {"*.tex": r"\input", "*.pdf": r"\noindent\includegraphics[width=85mm]"}
    if "graphicx" not in packages:
        del commands["*.pdf"]
    pages = [
        rf"{command}{{{path.relative_to(directory).as_posix()}}}\clearpage"
        for pattern, command in commands.items()
        for path in directory.rglob(pattern)
    ]
    preamble = rf"\documentclass{{article}}\usepackage{{{packages}}}"
    body = "".join(pages)
    (directory / "paper.ltx").write_text(rf"{preamble}\begin{{document}}{body}\end{{document}}")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.ltx"]
    result = subprocess.run(
        command, cwd=directory, capture_output=True, encoding="utf-8", errors="replace"
    )
    assert result.returncode == 0, result.stdout
    assert f"({len(pages)} pages" in result.stdout
    if "graphicx" in packages:
        assert "Overfull" not in result.stdout
        assert "Float too large" not in result.stdout


@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_exported_tables_compile(small_run, tmp_path, packages):
    assert_files_compile(write_sweep_report(tmp_path, small_run).output.directory, packages)


def test_summary_with_many_groups_and_any_characters_compiles(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    posts = ScoredPosts()
    latin_letters = [chr(code) for code in range(0xA1, 0x180)]
    names = ["".join(latin_letters[index::56]) for index in range(56)]
    large_groups = [UNSAFE_TEXT, "Новости 中文 😀"] * 32
    posts.set_column("account", (names + large_groups) * (POST_COUNT // 120))
    labels = posts.write_labels(posts.permutation[:100], ["“schlecht”", "中立", "très bon"])
    posts.summarize(*labels, "--by", "account")
    assert "(U+4E2D)" in posts.output.read_text("latex/summary-differences.tex")
    assert_files_compile(posts.output.directory, "booktabs,graphicx")
