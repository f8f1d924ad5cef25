"""The report as one HTML page that loads nothing else."""

from base64 import b64encode
from html import escape

from vmfl.reports.figures import Picture
from vmfl.reports.formats import spans
from vmfl.reports.tables import Cell, TextTable
from vmfl.reports.verdicts import EXPLANATION

HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>vmfl report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff; max-width: 72rem; margin: 1.5rem auto;
       padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.5rem }
h2 { font-size: 1.15rem; margin: 2.2rem 0 .5rem }
p { color: #555; font-size: .9rem; margin: .5rem 0 }
ul { padding-left: 1.2rem }
li { margin: .3rem 0 }
.notes { background: #fff6e0; padding: .6rem 1rem .6rem 2rem; max-height: 14rem; overflow-y: auto }
dl { display: grid; grid-template-columns: fit-content(30%) minmax(0, 1fr); gap: .3rem 1rem }
dt { font-weight: 600; overflow-wrap: anywhere }
dd { margin: 0 }
/* A table that is too wide scrolls beside its first column. A shadow on the right shows that there is more. */
.table { overflow-x: auto; background: linear-gradient(#fff, #fff) right / 24px 100% no-repeat local,
         linear-gradient(to left, #0004, #0000) right / 14px 100% no-repeat }
table { border-collapse: collapse; border-block: 2px solid; font-variant-numeric: tabular-nums; font-size: .95em }
th, td { padding: .2rem .6rem; text-align: left; vertical-align: bottom }
td + td { white-space: nowrap }
td:first-child, thead th:first-child { position: sticky; left: 0; background: #fff; max-width: 38vw }
thead th[colspan] { border-bottom: 1px solid #999; border-inline: .3rem solid #fff }
tbody { border-top: 1px solid }
tbody th { font-weight: normal; font-style: italic; background: #f3f3f3 }
tbody th span { position: sticky; left: .6rem; display: inline-block; max-width: calc(100vw - 4rem) }
.panels { display: flex; flex-wrap: wrap; gap: .5rem 1rem; align-items: flex-start }
img { width: 23rem; max-width: 100% }
@media (max-width: 30rem) {
  table { font-size: .85em }
  th, td { padding: .2rem .35rem }
  dl { display: block }
  dt { margin-top: .4rem }
}
</style>
<h1>vmfl report</h1>"""


def row(cells: list[Cell]) -> str:
    words = (f"<strong>{escape(cell.text)}</strong>" if cell.bold else escape(cell.text) for cell in cells)
    return "<tr>" + "".join(f"<td>{word}</td>" for word in words) + "</tr>"


def heading(words: str, columns: int = 0) -> str:
    span = f' colspan="{columns}"' if columns and words else ""
    return f"<th{span}>" + "<br>".join(map(escape, words.split("\n"))) + "</th>"


def table_section(table: TextTable) -> str:
    lines = ["<thead>"]
    if table.over:
        shared = spans(table, list(range(len(table.header))))
        lines += ["<tr>", *(heading(over, len(columns)) for over, columns in shared), "</tr>"]
    lines += ["<tr>", *map(heading, table.header), "</tr></thead>"]
    for setting, rows in table.blocks.items():
        above = f'<tr><th colspan="{len(table.header)}"><span>{escape(setting)}</span></th></tr>' if setting else ""
        lines += ["<tbody>", above, *map(row, rows), "</tbody>"]
    body = f'<div class="table" tabindex="0"><table>{"".join(lines)}</table></div>'
    return f"<h2>{escape(table.title)}</h2>{body}<p>{escape(table.caption)}</p>"


def picture_section(picture: Picture) -> str:
    """Each panel is an image of its own, so that a narrow screen shows them one below the other at full size."""
    title = escape(picture.title)
    images = [f'<img alt="{title}" src="data:image/png;base64,{b64encode(png).decode()}">' for png in picture.panels]
    return f'<h2>{title}</h2><div class="panels">{"".join(images)}</div><p>{escape(picture.caption)}</p>'


def items(lines: list[str]) -> str:
    return "".join(f"<li>{escape(line)}</li>" for line in lines)


def page(
    tables: list[TextTable], verdicts: list[str], description: dict[str, str], notes: list[str], pictures: list[Picture]
) -> str:
    main, *others = tables
    parts = [HEAD]
    if notes:
        parts.append(f'<ul class="notes">{items(notes)}</ul>')
    parts.append(table_section(main))
    if verdicts:
        parts.append(f"<h2>Is the lead significant?</h2><ul>{items(verdicts)}</ul><p>{escape(EXPLANATION)}</p>")
    facts = "".join(f"<dt>{escape(subject)}</dt><dd>{escape(words)}</dd>" for subject, words in description.items())
    parts.append(f"<h2>What was run</h2><dl>{facts}</dl>")
    parts += [table_section(table) for table in others if not table.detail]
    parts += map(picture_section, pictures)
    parts += [table_section(table) for table in others if table.detail]
    return "\n".join([*parts, "</html>\n"])
