"""The settings of the site, which `make docs` builds with Sphinx."""

import argparse
import re

from fedjax_core.learning.__main__ import _parser

project = html_title = "fedjax-core"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_show_copyright, html_copy_source = "furo", False, False
myst_heading_anchors = 3

default_role = "literal"  # Docstrings mark code as Markdown does.
autodoc_default_options = {"members": True}
autodoc_typehints, autodoc_preserve_defaults = "none", True
napoleon_use_ivar = python_use_unqualified_type_names = True
add_module_names, toc_object_entries_show_parents = False, "hide"

FLAGS = "<!-- The site lists every flag here. -->"
SECTION = re.compile(r"^\*\*(.+)\*\*\n\n((?:- .*\n)+)", re.M)


def flags():
    for name, parser in _parser()[1].items():
        parser.usage = argparse.SUPPRESS
        parser.formatter_class = lambda prog: argparse.HelpFormatter(prog, 2, 28, width=86)
        yield f"## {name}\n\n```text\n{parser.format_help()}```\n"


def menus(text):
    """The site's menu follows the quick start's lists of pages, which a git host shows too."""
    for caption, items in SECTION.findall(text):
        if pages := re.findall(r"^- \[[^]]+\]\(([\w-]+)\.md\)", items, re.M):
            yield "\n".join(["```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```\n"])


def complete(app, page, source):
    # A Markdown file outside the manual is no page, and is offered as a download as scripts are.
    source[0] = re.sub(r"\]\((\.\./[^)#]+\.md)\)", r"](path:\1)", source[0])
    if page == "index":
        source[0] += "\n" + "\n".join(menus(source[0]))
    elif page == "api":
        source[0] += "\n```{toctree}\n:hidden:\n:glob:\napi/*\n```\n"
    elif page == "flags":
        source[0] = source[0].replace(FLAGS, "\n".join(flags()))


def setup(app):
    app.connect("source-read", complete)
