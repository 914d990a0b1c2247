"""Showing a widget so that the notebook still has its view when there is no kernel."""

from collections.abc import Sequence

import ipywidgets as widgets
from IPython import get_ipython
from IPython.display import HTML, display

# While the widget is on the page its static copy is hidden. When it is not, JupyterLab's "model not found" is.
EITHER_OR = """<style>
body:has(.{live}) :is(.{copy}, .jp-OutputArea-child:has(.{copy})),
.jp-OutputArea-child:has(+ .jp-OutputArea-child .{copy}):not(:has(.{copy}, .{live})) {{ display: none; }}
</style>"""


class Widget:
    box: widgets.Widget
    views: Sequence[widgets.HTML]  # all that it shows but its controls

    def static(self) -> str:
        """The same view as plain HTML."""
        return "".join(view.value for view in self.views)


def show(widget: Widget) -> None:
    """Display a widget. A saved notebook keeps its latest view as plain HTML, which is all that Papermill gets."""
    kernel = getattr(get_ipython(), "kernel", None)
    if not (kernel and kernel.get_parent().get("content", {}).get("allow_stdin")):
        display(_as_html(widget.static()))
        return
    live, copy = (f"madlib-{kind}-{widget.box.model_id}" for kind in ("live", "copy"))
    widget.box.add_class(live)
    handle = {"version_major": 2, "version_minor": 0, "model_id": widget.box.model_id}
    display({"application/vnd.jupyter.widget-view+json": handle, "text/plain": ""}, raw=True)
    for view in widget.views:  # an output each, so that a slider does not send the video again
        _mirror(view, copy, EITHER_OR.format(live=live, copy=copy))


def _mirror(view: widgets.HTML, css_class: str, style: str) -> None:
    output = display(_as_html(style + view.value, css_class), display_id=True)
    view.observe(lambda change: output.update(_as_html(style + change["new"], css_class)), "value")


def _as_html(contents: str, css_class: str = "") -> HTML:
    # The other classes keep MathJax from taking a question's dollar signs for a formula.
    return HTML(f'<div class="tex2jax_ignore mathjax_ignore {css_class}">{contents}</div>')
