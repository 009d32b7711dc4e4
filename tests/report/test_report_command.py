"""The input and output paths of `cois report`, and the content of its page."""

import base64
import io
import shutil
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt
from PIL import Image

from cois_lightning.cli import main
from cois_lightning.data.datasets.demo import generate_demo
from tests.helpers.pages import UNSAFE_TEXT, ParsedPage
from tests.helpers.reports import make_predictions
from tests.helpers.training import RunFiles


def test_report_does_not_overwrite_user_file(builder, capsys):
    builder.add_run("a", make_predictions(1))
    output_directory = builder.output.directory
    output_directory.mkdir()
    (output_directory / "table.tex").write_text("user content")
    assert builder.run_command() == 2
    assert "table.tex was not written by COIS" in capsys.readouterr().err
    assert [path.read_text() for path in output_directory.iterdir()] == ["user content"]


def test_report_overwrites_only_its_unmodified_outputs(builder):
    builder.add_run("a", make_predictions(1))
    assert builder.run_command() == 0
    assert builder.run_command() == 0
    path = builder.output.directory / "table.tex"
    edited_text = path.read_text() + "% user comment"
    path.write_text(edited_text)
    assert builder.run_command() == 2
    assert path.read_text() == edited_text


def test_jobs_without_results_are_listed(builder):
    builder.add_run("finished", make_predictions(1))
    stopped_directory = builder.add_run("stopped", make_predictions(1))
    (stopped_directory / "metrics.json").unlink()
    corrupt_directory = builder.add_run("corrupt", make_predictions(1))
    (corrupt_directory / "predictions.csv").write_text("image,fold,label,prediction,p_a\nx,1,b,a,1")
    failed_directory = builder.runs_directory / "nested/failed"
    failed_directory.mkdir(parents=True)
    (failed_directory / "error.txt").write_text("Out of memory\n\nTraceback")
    assert len(builder.write_report()) == 1
    html = builder.page.html
    assert "runs/nested/failed</code> Failed. Out of memory<" in html
    assert "runs/stopped</code> Unfinished" in html
    assert "runs/corrupt</code> Unreadable. predictions.csv, line 2" in html


@pytest.mark.parametrize(
    ("input_name", "output_name", "message"),
    [
        ("missing", "report", "isn't a directory"),
        ("empty", "report", "holds no run"),
        ("runs/a", "file", "Choose another --out"),
    ],
)
def test_invalid_path_is_rejected(builder, tmp_path, capsys, input_name, output_name, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    builder.add_run("a", make_predictions(1))
    assert main(["report", str(tmp_path / input_name), "--out", str(tmp_path / output_name)]) == 2
    assert message in capsys.readouterr().err


def test_user_text_is_escaped_in_every_format(builder):
    predictions = make_predictions(1, classes=(UNSAFE_TEXT, "b"))
    builder.add_run("a", predictions, model=UNSAFE_TEXT, data=UNSAFE_TEXT)
    (row,) = builder.write_report()
    assert row["method"] == f"'{UNSAFE_TEXT}"
    assert row["data"] == f"'{UNSAFE_TEXT}"
    assert builder.page.tables["results"][2][0] == UNSAFE_TEXT
    assert "<img src=x" not in builder.page.html
    markdown = ParsedPage(MarkdownIt().enable("table").render(builder.output.read_text("table.md")))
    assert markdown.tables[None][1][0] == UNSAFE_TEXT
    assert not markdown.find_images()
    latex = builder.output.read_text("table.tex")
    assert r"\_d\_ {[}e{]}(f) \textbackslash{}input\{g\} 5\% \$h\$ \&amp;" in latex
    assert r"\input" not in latex


def assert_embeds_misclassified_images(html, run):
    """Assert that a page embeds the errors of `run`, most confident first, then six samples."""
    errors = [row for row in run.read_table("predictions.csv") if row["label"] != row["prediction"]]
    errors.sort(key=lambda row: -float(row[f"p_{row['prediction']}"]))
    expected_names = [row["image"] for row in errors]
    assert expected_names
    error_count = len(expected_names)
    test_images = [row["image"] for row in run.read_table("predictions.csv")]
    expected_names += [test_images[index * (len(test_images) - 1) // 5] for index in range(6)]
    region_images = [row["image"] for row in run.read_table("regions.csv")]
    expected_box_count = sum(map(region_images.count, expected_names))
    assert expected_box_count > 0

    page = ParsedPage(html)
    assert [image["alt"] for image in page.find_images()] == expected_names
    box_count = sum(attributes.get("class") == "box" for _, attributes in page.tags)
    assert box_count == expected_box_count
    for image in page.find_images()[:error_count]:
        jpeg = base64.b64decode(image["src"].removeprefix("data:image/jpeg;base64,"))
        assert max(Image.open(io.BytesIO(jpeg)).size) == 256
    urls = [attributes.get("src") or attributes.get("href") or "#" for _, attributes in page.tags]
    assert all(url.startswith(("data:", "#", "figures/")) for url in urls)


def test_run_report_embeds_misclassified_images(small_run):
    assert_embeds_misclassified_images(small_run.read_text("report.html"), small_run)


def test_run_report_links_to_no_file(small_run):
    assert 'href="figures/' not in small_run.read_text("report.html")


def test_region_samples_are_decoded_from_original_files(small_run):
    sample = ParsedPage(small_run.read_text("report.html")).find_images()[-1]
    jpeg = base64.b64decode(sample["src"].removeprefix("data:image/jpeg;base64,"))
    with Image.open(generate_demo(images=40).root / sample["alt"]) as original:
        assert Image.open(io.BytesIO(jpeg)).size == original.size


@pytest.mark.slow
def test_report_of_moved_run_needs_neither_torch_nor_dataset(small_run, tmp_path):
    moved_directory = shutil.copytree(small_run.directory, tmp_path / "moved")
    (moved_directory / "report.html").unlink()
    script = (
        "import sys; from cois_lightning.cli import main;"
        "sys.exit(main(['report', 'moved']) or 'torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    html = RunFiles(tmp_path / "report").read_text("report.html")
    assert_embeds_misclassified_images(html, small_run)
