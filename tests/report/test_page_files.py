"""Several commands can write their pages to one directory."""

from cois_lightning.report.page_files import write_page_files


def test_files_of_another_command_are_not_stale(tmp_path):
    write_page_files(tmp_path, {"figures/a-old.svg": "1"}, ["figures/a-*"])
    write_page_files(tmp_path, {"figures/b-plot.svg": "2"}, ["figures/b-*"])
    write_page_files(tmp_path, {"figures/a-new.svg": "3"}, ["figures/a-*"])
    assert {path.name for path in tmp_path.glob("figures/*")} == {"a-new.svg", "b-plot.svg"}
