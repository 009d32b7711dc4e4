"""The layout of a report in headless Chromium."""

import json
import os
import re
import shutil
import subprocess
from html import unescape

import numpy as np
import pytest
from PIL import Image

from cois_lightning.data.datasets.demo import generate_demo
from tests.helpers.pages import UNSAFE_TEXT
from tests.helpers.reports import ReportBuilder, make_predictions
from tests.helpers.training import RunFiles

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="no chromium is on PATH")

# The report's content security policy blocks scripts, so a parent page takes the measurements.
PARENT_PAGE = """
<iframe src="report.html" width="%d" height="800" onload="measurePage(contentDocument)"></iframe>
<pre></pre>
<script>
function getRelativeBounds(element, container) {
  const inner = element.getBoundingClientRect();
  const outer = container.getBoundingClientRect();
  return [(inner.left - outer.left) / outer.width, (inner.top - outer.top) / outer.height,
          (inner.right - outer.left) / outer.width, (inner.bottom - outer.top) / outer.height];
}
function measurePage(page) {
  const selectAll = (selector) => [...page.querySelectorAll(selector)];
  document.querySelector("pre").textContent = JSON.stringify({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    requestCount: page.defaultView.performance.getEntriesByType("resource").length,
    isImageDecoded: selectAll("img").map((image) => image.naturalWidth > 0),
    isCurveVisible: selectAll("polyline").map((line) => line.getTotalLength() > 0),
    methods: selectAll("#results .measured th").map((cell) => cell.innerText),
    boxes: [...page.querySelector("details[open] .gallery figure").querySelectorAll(".box")].map(
      (box) => getRelativeBounds(box, box.parentElement.querySelector("img"))),
  });
}
</script>"""


def measure_page(url, profile_directory):
    """Load `PARENT_PAGE` from `url` in Chromium, and return its measurements."""
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-sync",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = [CHROMIUM, *flags, f"--user-data-dir={profile_directory}", "--dump-dom", url]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
    return json.loads(unescape(re.search("<pre>(.*)</pre>", result.stdout)[1]))


def read_relative_boxes(run, image_name):
    """Return the run's boxes in a demo image, as fractions of its width and height."""
    with Image.open(generate_demo(images=40).root / image_name) as image:
        width, height = image.size
    boxes = [
        [float(row[coordinate]) for coordinate in ("x1", "y1", "x2", "y2")]
        for row in run.read_table("regions.csv")
        if row["image"] == image_name
    ]
    return np.array(boxes) / [width, height, width, height]


@pytest.mark.parametrize("width", [1280, 400])
def test_page_renders_completely_with_boxes_in_position(small_run, server, tmp_path, width):
    served_directory, url = server
    builder = ReportBuilder(tmp_path, small_run)
    builder.output = RunFiles(served_directory)
    builder.add_run("a", make_predictions(2), {"recipe.lr": 0.1})
    builder.add_run("b", make_predictions(1), {"recipe.lr": 0.2})
    builder.add_run("c", make_predictions(1), model=UNSAFE_TEXT)
    builder.write_report()
    (served_directory / "parent.html").write_text(PARENT_PAGE % width)

    actual = measure_page(f"{url}/parent.html", tmp_path / "profile")
    assert actual["overflow"] == 0
    assert actual["requestCount"] == 0
    assert set(actual["isImageDecoded"]) == {True}
    assert actual["isCurveVisible"] == [True] * 4
    assert actual["methods"] == ["cois with Tiny", UNSAFE_TEXT]
    expected_boxes = read_relative_boxes(small_run, builder.page.find_images()[0]["alt"])
    np.testing.assert_allclose(actual["boxes"][::-1], expected_boxes, atol=0.02)
