"""Reads the HTML of a result as a notebook's front end would."""

import base64
import io
from html.parser import HTMLParser

from PIL import Image


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tables, self.images, self.tags, self._open = [], [], set(), []
        self.text = ""
        self.typeset_text = ""  # what MathJax would look for formulas in
        self.feed(html)
        assert self._open == []

    def column(self, header):
        """Of the first table that has it."""
        headers, *rows = next(table for table in self.tables if header in table[0])
        return [row[headers.index(header)] for row in rows]

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            data = dict(attributes)["src"].removeprefix("data:image/jpeg;base64,")
            self.images.append(Image.open(io.BytesIO(base64.b64decode(data))))
            return
        self._open.append(tag)
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag in ("th", "td"):
            self.tables[-1][-1].append("")

    def handle_endtag(self, tag):
        assert self._open.pop() == tag

    def handle_data(self, data):
        self.text += f"{data}\n"
        if "tr" in self._open:
            self.tables[-1][-1][-1] += data
        if not {"pre", "code"} & set(self._open):
            self.typeset_text += data
