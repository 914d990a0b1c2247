"""Tables, figures and widgets for the notebooks, and the runner that executes them."""

import lazy_loader

# seaborn and ipywidgets take a second each to import, and the runner needs neither.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
