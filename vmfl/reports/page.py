"""The report as one HTML page that loads nothing else."""

from base64 import b64encode
from html import escape

from vmfl.reports.figures import Picture
from vmfl.reports.tables import Cell, TextTable

HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>vmfl report</title>
<style>
body { font: 14px/1.45 system-ui, sans-serif; color: #222; background: #fff; max-width: 72rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: break-word }
h2 { font-size: 1.15rem; margin: 2.2rem 0 .5rem }
p { color: #555; font-size: .9rem; margin: .5rem 0 }
ul { background: #fff6e0; padding: .6rem 1rem .6rem 2rem; max-height: 12rem; overflow-y: auto }
div { overflow-x: auto }
table { border-collapse: collapse; border-block: 2px solid; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .6rem; text-align: left }
td:nth-child(n + 3) { white-space: nowrap }
tbody { border-top: 1px solid }
tbody th { font-weight: normal; font-style: italic; background: #f3f3f3 }
img { max-width: 100%; zoom: .65 }
</style>
<h1>vmfl report</h1>"""


def row(cells: list[Cell]) -> str:
    words = (f"<strong>{escape(cell.text)}</strong>" if cell.bold else escape(cell.text) for cell in cells)
    return "<tr>" + "".join(f"<td>{word}</td>" for word in words) + "</tr>"


def table_section(table: TextTable) -> str:
    lines = ["<thead><tr>", *(f"<th>{escape(name)}</th>" for name in table.header), "</tr></thead>"]
    for setting, rows in table.blocks.items():
        heading = f'<tr><th colspan="{len(table.header)}">{escape(setting)}</th></tr>' if setting else ""
        lines += ["<tbody>", heading, *map(row, rows), "</tbody>"]
    return f"<h2>{escape(table.title)}</h2><div><table>{''.join(lines)}</table></div><p>{escape(table.caption)}</p>"


def picture_section(picture: Picture) -> str:
    title, source = escape(picture.title), f"data:image/png;base64,{b64encode(picture.png).decode()}"
    return f'<h2>{title}</h2><img alt="{title}" src="{source}"><p>{escape(picture.caption)}</p>'


def page(tables: list[TextTable], notes: list[str], pictures: list[Picture]) -> str:
    parts = [HEAD]
    if notes:
        parts += ["<ul>", *(f"<li>{escape(note)}</li>" for note in notes), "</ul>"]
    parts += [table_section(table) for table in tables if not table.detail]
    parts += map(picture_section, pictures)
    parts += [table_section(table) for table in tables if table.detail]
    return "\n".join([*parts, "</html>\n"])
