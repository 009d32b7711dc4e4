"""Extract the files that the manual's tutorials tell a user to save."""

import re

from tests.helpers.paths import REPOSITORY_ROOT


def write_tutorial_files(directory):
    """Write each file of docs/extending.md below `directory`, and return the page's text."""
    page = (REPOSITORY_ROOT / "docs/extending.md").read_text(encoding="utf-8")
    pattern = r"Save this as `(.+?)`.*?```\w+\n(.*?)```"
    for file_name, content in re.findall(pattern, page, re.DOTALL):
        path = directory / file_name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    return page
