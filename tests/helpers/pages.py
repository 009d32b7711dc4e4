"""Inspect generated HTML pages."""

import re
from html import unescape
from html.parser import HTMLParser

# Special characters of spreadsheets, HTML, Markdown and LaTeX, which outputs must escape.
UNSAFE_TEXT = r"=<img src=x onerror=alert(1)> a|b *c* _d_ [e](f) \input{g} 5% $h$ &amp;"


class ParsedPage(HTMLParser):
    """A page's `tags`, and the cell texts of its `tables` by their id or class."""

    def __init__(self, html):
        super().__init__()
        self.html = html
        self.tags = []
        self.tables = {}
        self._rows = []
        self._is_in_cell = False
        self.feed(html)

    def handle_starttag(self, tag, attribute_pairs):
        attributes = dict(attribute_pairs)
        self.tags.append((tag, attributes))
        if tag == "table":
            table_name = attributes.get("id") or attributes.get("class")
            self._rows = self.tables.setdefault(table_name, [])
        elif tag == "tr":
            self._rows.append([])
        elif tag in ("td", "th"):
            self._rows[-1].append("")
            self._is_in_cell = True

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self._rows[-1][-1] = " ".join(self._rows[-1][-1].split())
            self._is_in_cell = False

    def handle_data(self, text):
        if self._is_in_cell:
            self._rows[-1][-1] += text

    @property
    def findings(self):
        """The text of the paragraphs that state what the page found."""
        paragraphs = re.search('<div id="findings">(.*?)</div>', self.html, re.DOTALL)[1]
        return unescape(re.sub("</?p>", " ", paragraphs)).strip()

    def find_images(self):
        """Return the attributes of each img tag."""
        return [attributes for tag, attributes in self.tags if tag == "img"]
