"""The report.html that training writes into a run's directory."""

import pytest

from cois_lightning.cli import main
from tests.helpers.images import write_rater_table, write_tinted_images
from tests.helpers.pages import ParsedPage
from tests.helpers.training import TINY_ENCODER_OVERRIDES, train_run


@pytest.mark.slow
def test_detector_only_run_has_report_without_cache(tmp_path):
    run = train_run(tmp_path / "run", "model=detector", "cache=false")
    page = ParsedPage(run.read_text("report.html"))
    assert page.tables["detectors"][1][-1] == f"{run.metrics['detector']['test']['recall']:.3f}"
    assert len(page.find_images()) == run.metrics["test_images"]
    assert main(["report", str(run.directory), "--out", str(tmp_path / "out")]) == 0


def test_report_names_label_file_and_lists_only_effective_settings(tmp_path, capsys):
    labels = {name: [warmth] for name, warmth in write_tinted_images(tmp_path).items()}
    data_overrides = write_rater_table(tmp_path / "warmth.csv", labels)
    run = train_run(tmp_path / "run", "model=probe", *data_overrides, base=TINY_ENCODER_OVERRIDES)
    html = run.read_text("report.html")
    assert "probe on warmth.csv" in capsys.readouterr().out
    assert " on warmth.csv</title>" in html
    keys = [row[0] for row in ParsedPage(html).tables[None]]
    assert "encoder.size" in keys
    assert not [key for key in keys if key.startswith(("recipe", "loss", "detector", "augm"))]
