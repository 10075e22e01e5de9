"""Sphinx's settings for `make docs`, which builds the manual and the API reference."""

import subprocess
from pathlib import Path

from sphinx.application import Sphinx

ROOT = Path(__file__).parents[1]

project = "seamops"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "breathe"]

# The sources are the whole repository, so that a link reads the same there and in the built pages.
root_doc = "docs/index"
include_patterns = ["README.md", "CONTRIBUTING.md", "docs/**"]
myst_heading_anchors = 3
default_role = "literal"  # docstrings put code between single backticks, as Markdown does

autodoc_default_options = {"members": True, "inherited-members": "Module, Optimizer, tuple"}
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
autodoc_typehints_format = "short"
python_use_unqualified_type_names = True
maximum_signature_line_length = 100

html_theme = "furo"
html_title = project
html_show_copyright = False
html_static_path = ["manual.css"]
html_css_files = ["manual.css"]

breathe_projects = {project: "../build/doxygen"}
breathe_default_project = project
breathe_show_include = False
breathe_domain_by_extension = {"h": "c"}


def add_c_headers(_app: Sphinx, page: str, source: list[str]) -> None:
    """Gives the C reference a section for each header, so that a new family needs no edit."""
    if page != "docs/reference/c":
        return
    subprocess.run(["doxygen", "docs/Doxyfile"], cwd=ROOT, check=True)
    headers = (ROOT / "include/seamops").glob("*.h")
    names = [header.name for header in headers if 'extern "C"' in header.read_text("utf-8")]
    for name in sorted(names, key=lambda name: (name != "core.h", name)):
        source[0] += f"\n{name}\n{'-' * len(name)}\n\n.. doxygenfile:: {name}\n"


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_c_headers)
