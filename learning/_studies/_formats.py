"""Tables as CSV, Markdown and LaTeX, in which users' labels stay text."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

from fedjax_core._util._text import printable

from ._tables import Table

# What a spreadsheet would read as a formula, a number, a date or a truth value.
_NOT_TEXT = re.compile(
    r"[\s\x00-\x1f]*([=+\-@＝＋－＠].*|[\d\s.,:/%$()e+-]*\d[\s.%)]*|true|false)|[\t\r\n].*",  # noqa: RUF001
    re.IGNORECASE | re.DOTALL,
)
# Markup, mathematics, and what would start a link or an emoji.
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|~&$#@]|:(?=\S)|(?<=www)\.", re.IGNORECASE)
_LIST_MARKER = re.compile(r"^(\d*)([-+.)] )")
_LATEX = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    # After the end of a line, these would be read as its arguments.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "≥": r"$\geq$",
}


def as_csv(rows: Iterable[Iterable[Any]]) -> str:
    def kept(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and _NOT_TEXT.fullmatch(value) else value

    # Quoted text is not split by a spreadsheet that also takes `;` as a separator.
    writer = csv.writer(file := io.StringIO(newline=""), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(kept, row) for row in rows)
    return file.getvalue()


def as_markdown(table: Table) -> str:
    """A title, a table as GitHub reads them, and its caption."""
    head, *body = (list(map(markdown_text, line)) for line in table.lines)
    lines = [head, [":--", *["--:"] * (len(head) - 1)], *body]
    grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    parts = f"### {markdown_text(table.title)}", grid, markdown_text(table.caption)
    return "\n\n".join(filter(None, parts)) + "\n"


def markdown_text(text: str) -> str:
    escaped = _MARKDOWN.sub(r"\\\g<0>", printable(text).strip())
    return _LIST_MARKER.sub(r"\1\\\2", escaped)


def as_latex(table: Table) -> str:
    """A `table` environment, which needs no package."""
    head, *body = (" & ".join(map(_latex_text, line)) + r" \\" for line in table.lines)
    caption = _latex_text(f"{table.title}. {table.caption}".strip())
    columns = "l" + "r" * (len(table.lines[0]) - 1)
    start = r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"
    grid = rf"\begin{{tabular}}{{{columns}}}", r"\hline", head, r"\hline", *body, r"\hline"
    return "\n".join([*start, *grid, r"\end{tabular}", r"\end{table}", ""])


def _latex_text(text: str) -> str:
    escaped = "".join(_LATEX.get(character, character) for character in printable(text))
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # TeX would join these pairs.
