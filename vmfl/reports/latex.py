"""Write tables as LaTeX, which pdflatex compiles alone and a paper can `\\input`."""

import re
import unicodedata

from vmfl.reports.formats import slices, spans
from vmfl.reports.tables import Cell, TextTable

WIDTH = 100  # characters in a line. A page holds about 85, and shrinks a wider table to fit
ROWS = 32  # in one table; more go on in another, since a table cannot break across pages
# Inside a document, LaTeX has made \@nodocument the same as \relax.
START = r"""% Compile this file alone, or \input it in a paper that has \usepackage{booktabs,graphicx}.
\expandafter\ifx\csname @nodocument\endcsname\relax\def\vmflend{}\else
\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\def\vmflend{\end{document}}\fi"""
END = r"\vmflend"

_SYMBOLS = (
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # a row's first character could continue the \\ before it
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}", "`": r"\textasciigrave{}"}
    | {"±": r"$\pm$", "†": r"$^\dagger$", "≤": r"$\leq$", "≥": r"$\geq$", "→": r"$\to$", "∞": r"$\infty$"}
    | {"\N{MINUS SIGN}": "$-$", "\N{MULTIPLICATION SIGN}": r"$\times$", "\N{MICRO SIGN}": r"$\mu$"}
    | {"\N{EN DASH}": "--", "\N{EM DASH}": "---", "\N{RIGHT SINGLE QUOTATION MARK}": "'"}
    | {character: character for character in "ßæÆøØœŒłŁ"}
)
_ACCENTS = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"  # that every font encoding has
_ACCENT_COMMANDS = dict(zip(_ACCENTS, "`'^~=u.\"rHvc", strict=True))
_GREEK_CAPITALS = "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"  # the others look like Latin ones


def _character(character: str) -> str:
    if character in _SYMBOLS or character.isascii():
        return _SYMBOLS.get(character, character)
    parts = unicodedata.normalize("NFD", character)
    letter, accent = parts[0], parts[1:]
    if letter.isascii() and letter.isalpha() and accent in _ACCENT_COMMANDS:
        return f"\\{_ACCENT_COMMANDS[accent]}{{{letter}}}"
    if "\u0391" <= character <= "\u03c9" and (
        greek := re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(character, ""))
    ):
        name = greek[2].replace("LAMDA", "LAMBDA").capitalize()  # as Unicode spells it
        if greek[1] == "SMALL" and name != "Omicron":
            return f"$\\{name.lower()}$"
        if name in _GREEK_CAPITALS.split():
            return f"$\\{name}$"
    # XeLaTeX and LuaLaTeX take any letter. pdflatex would stop at it, so there its number stands in.
    return rf"{{\ifdefined\Umathchar {character}\else[U+{ord(character):04X}]\fi}}"


def escape(words: str) -> str:
    escaped = "".join(map(_character, unicodedata.normalize("NFC", words)))
    return r"\shortstack{" + escaped.replace("\n", r"\\") + "}" if "\n" in escaped else escaped


def _line(cells: list[Cell]) -> str:
    return " & ".join(rf"\textbf{{\boldmath {escape(c.text)}}}" if c.bold else escape(c.text) for c in cells) + r" \\"


def _tabular(table: TextTable, columns: list[int], rows: list[tuple[str, list[Cell]]]) -> list[str]:
    """These columns of `rows`, each of which comes with its setting."""
    lines = [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"]
    lines += [rf"\begin{{tabular}}{{l{'c' * (len(columns) - 1)}}}", r"\toprule"]
    if table.over:
        shared = spans(table, columns)
        lines.append(" & ".join(rf"\multicolumn{{{len(own)}}}{{c}}{{{escape(over)}}}" for over, own in shared) + r" \\")
        ranges = [(columns.index(own[0]) + 1, columns.index(own[-1]) + 1) for over, own in shared if over]
        lines.append(" ".join(rf"\cmidrule(lr){{{first}-{last}}}" for first, last in ranges) or "%")
    lines.append(_line([Cell(table.header[column]) for column in columns]))
    previous = None
    for setting, row in rows:
        if setting != previous:
            heading = rf"\multicolumn{{{len(columns)}}}{{l}}{{\textit{{{escape(setting)}}}}} \\"
            lines += [r"\midrule", *[heading] * bool(setting)]
        lines.append(_line([row[column] for column in columns]))
        previous = setting
    return [*lines, r"\bottomrule", r"\end{tabular}}"]


def _floats(table: TextTable) -> list[list[str]]:
    """The table's tabulars, as many together as fit on a page."""
    rows = [(setting, row) for setting, block in table.blocks.items() for row in block]
    most = ROWS // 2 if any(table.blocks) else ROWS  # each row may have a setting's line above it
    floats: list[list[str]] = []
    for columns in slices(table, WIDTH):
        for start in range(0, len(rows), most):
            lines = _tabular(table, columns, rows[start : start + most])
            if floats and len(floats[-1]) + len(lines) <= ROWS + 10:
                floats[-1] += [r"\par\medskip", *lines]
            else:
                floats.append(lines)
    return floats


def latex(tables: list[TextTable], name: str) -> str:
    """A paper refers to the tables as tab:NAME-1, tab:NAME-2 and so on."""
    lines = [START]
    for place, table in enumerate(tables, 1):
        for number, tabulars in enumerate(_floats(table)):
            caption = f"{table.title}, continued." if number else f"{table.title}. {table.caption}"
            label = "" if number else rf"\label{{tab:{name}-{place}}}"
            lines += ["", r"\begin{table}[!htbp]", r"\centering\setlength{\tabcolsep}{4pt}"]
            lines += [rf"\caption{{{escape(caption)}}}{label}\smallskip\footnotesize", *tabulars, r"\end{table}"]
    return "\n".join([*lines, "", END, ""])
