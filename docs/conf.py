"""Sphinx's settings for the site: `sphinx-build -W -c docs . site/html`."""

from sphinx.application import Sphinx

project = "madlib"
extensions = ["myst_nb", "sphinx_external_toc"]
include_patterns = ["README.md", "CHANGELOG.md", "data/README.md", "docs/*.md", "notebooks/[0-9][0-9]_*.ipynb"]
exclude_patterns = [".*", "runs", "site"]  # not to search them
external_toc_path = "docs/contents.yml"

html_theme = "furo"
html_title = project
html_show_copyright = False
html_static_path = ["site.css"]
html_css_files = ["site.css"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 4
mathjax3_config = {"tex": {"inlineMath": [["\\(", "\\)"], ["$", "$"]]}}  # a table's labels have dollar signs
nb_execution_mode = "off"  # `madlib reproduce` executes them
nb_mime_priority_overrides = [("html", "application/vnd.jupyter.widget-view+json", None)]  # its static view stays


def setup(app: Sphinx) -> None:
    app.set_html_assets_policy("always")  # MathJax, also on a page whose only maths is in a table
