"""Sphinx's settings. `make docs` builds the site in build/docs.

The pages are plain Markdown, so what only a site needs is added here: the README as the front page,
the navigation, and the reference that comes from the code.
"""

import re
import textwrap
from importlib import import_module, metadata
from pathlib import Path

import typer
from sphinx.ext.autodoc.mock import mock
from sphinx.util import logging

from dinokit.cli.main import application

DOCS = Path(__file__).parent
NAVIGATION = {
    "Start": [
        "Quick start <self>",
        "install",
        "Tutorial <tutorial>",
        "Tutorial in time <tutorial-tumor>",
        "Tutorial on control <tutorial-control>",
        "gallery",
    ],
    "Problems and data": [
        "Presets and your own PDE <problems>",
        "parts",
        "time",
        "physics",
        "files",
        "generation",
        "clusters",
    ],
    "Operators": ["training", "prediction", "inference", "decisions", "umbridge"],
    "Optimizers": [
        "optimizers",
        "optimizers-rules",
        "optimizers-loops",
        "optimizers-newton",
        "optimizers-sampling",
    ],
    # Every page that is named nowhere follows these.
    "Results": ["benchmarks", "accuracy", "reproductions"],
    "Reference": ["formats", "architecture", "api"],
}
PARTS = ("pde", "data", "operators", "optim")

project = "dinokit"
author = "The dinokit developers"
release = metadata.version("dinokit")
extensions = ["myst_parser", "sphinx.ext.autodoc"]

html_theme = "furo"
html_title = "dinokit"
html_theme_options = {"light_css_variables": {"code-font-size": "73%"}}  # 100 columns fit.
html_show_copyright = False
html_copy_source = False
myst_heading_anchors = 4
smartquotes = False  # It would turn the two hyphens of an option into a dash.

default_role = "literal"
add_module_names = False
toc_object_entries_show_parents = "hide"
maximum_signature_line_length = 80
python_use_unqualified_type_names = True
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_default_options = {
    "members": True,
    "undoc-members": True,
    "imported-members": True,
    "exclude-members": "TYPE_CHECKING, lazy_names, model_config",
}


def toctree(entries, *options):
    return "\n".join(["\n```{toctree}", ":hidden:", *options, "", *entries, "```\n"])


def front_page():
    """Return the README, with its links made relative to this folder, and the navigation."""
    text = (DOCS.parent / "README.md").read_text(encoding="utf-8")
    text = re.sub(r"\]\((?!\w+:|#)", "](../", text).replace("](../docs/", "](")
    named = {re.sub(r".*<|>", "", entry) for group in NAVIGATION.values() for entry in group}
    pages = {page.relative_to(DOCS).with_suffix("").as_posix() for page in DOCS.rglob("*.md")}
    others = sorted(page for page in pages - named - {"index"} if not page.startswith("api/"))
    groups = NAVIGATION | {"Results": NAVIGATION["Results"] + others}
    return text + "".join(toctree(group, f":caption: {name}") for name, group in groups.items())


def command_reference():
    """Return a section for each command, from what its --help says."""
    lines = []
    for name, command in typer.main.get_command(application()).commands.items():
        context = typer.Context(command, info_name=name)
        usage = " ".join(["dinokit", name, *command.collect_usage_pieces(context)])
        lines += ["", f"## {name}", "", f"```text\n{usage}\n```", "", command.help, ""]
        lines += ["| Argument or option | Meaning |", "|---|---|"]
        for parameter in sorted(command.params, key=lambda x: x.param_type_name):
            label, meaning = (x.replace("|", r"\|") for x in parameter.get_help_record(context))
            lines.append(f"| `{label}` | {meaning} |")
    return "\n".join(lines)


def complete_page(app, name, source):
    if name == "index":
        source[0] = front_page()
    elif name == "api":
        source[0] += toctree([f"api/{part}" for part in (*PARTS, "command")])
    elif name == "api/command":
        source[0] += command_reference()


def plain_docstring(app, kind, name, value, options, lines):
    """Read a docstring as plain text with `code`, in which an indented paragraph is verbatim."""
    paragraphs = []
    for paragraph in "\n".join(lines).split("\n\n"):
        paragraph = textwrap.indent(paragraph, "    " * paragraph.startswith(">>>"))
        if paragraph.startswith(" "):
            paragraphs.append(f".. code-block:: text\n\n{paragraph}")
        else:
            pieces = re.split(r"(`[^`]+`)", re.sub(r"\n(?!- ) *", " ", paragraph))
            pieces[::2] = [re.sub(r"([\\*|_`])", r"\\\1", text) for text in pieces[::2]]
            pieces[1::2] = [rf"\ {code}\ " for code in pieces[1::2]]
            paragraphs.append("".join(pieces))
    lines[:] = [*"\n\n".join(paragraphs).splitlines(), ""]


def require_public_names(app, environment):
    """Warn of a name that the reference lacks. autodoc passes over those that fail to import."""
    for part in PARTS:
        package = import_module(f"dinokit.{part}")
        for name in getattr(package, "__all__", dir(package)):
            homes = {f"dinokit.{own}.{name}" for own in (part, "data")}  # `pde` shares some.
            if homes.isdisjoint(environment.domains["py"].objects):
                logging.getLogger(__name__).warning(f"The reference lacks dinokit.{part}.{name}.")


def setup(app):
    with mock(["dolfin", "hippylib"]):  # They cannot be installed beside FEniCSx.
        import_module("dinokit.pde.adapters.hippylib_model")
    app.connect("env-check-consistency", require_public_names)
    app.connect("source-read", complete_page)
    app.connect("autodoc-process-docstring", plain_docstring)
