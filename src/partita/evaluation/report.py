"""A self-contained HTML report: one file, with no scripts or network requests."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from partita.errors import PartitaError
from partita.runtime.files import require_unused_path, write_atomically

_FIGURE_DPI = 100
_PAGE_HEADER = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Synthetic and real data compared</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin: 2.5rem 0 0 }
img { max-width: 100% }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .3rem 1.5rem .3rem 0; border-bottom: 1px solid #ddd }
td:not(:last-child) { white-space: nowrap }
</style>
<h1>Synthetic and real data compared</h1>
"""


class Section(NamedTuple):
    """All strings are plain text, which is escaped. The first row of `table` is its header."""

    title: str
    text: str
    table: Sequence[Sequence[str]] = ()
    figure: Figure | None = None


def validate_report_path(path: Path) -> None:
    require_unused_path(path)
    if path.suffix.lower() not in (".html", ".htm"):
        raise PartitaError(f"`report` must end with .html or .htm; got {path}.")


def write_report(sections: Iterable[Section], path: Path) -> None:
    page = _PAGE_HEADER + "\n".join(map(_render_section, sections)) + "\n</html>\n"
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, "utf-8")


def _render_section(section: Section) -> str:
    elements = [f"<h2>{escape(section.title)}</h2>", f"<p>{escape(section.text)}</p>"]
    if section.table:
        header, *body = section.table
        rows = [_render_row(header, "th"), *(_render_row(cells, "td") for cells in body)]
        elements.append(f"<table>{''.join(rows)}</table>")
    if section.figure is not None:
        buffer = io.BytesIO()
        section.figure.savefig(buffer, format="png", dpi=_FIGURE_DPI)
        url = "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
        elements.append(f'<img alt="{escape(section.title)}" src="{url}">')
    return "\n".join(elements)


def _render_row(cells: Sequence[str], tag: str) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"
