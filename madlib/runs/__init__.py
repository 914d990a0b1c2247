"""Record a benchmark once, then replay and score any rule without the model."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["selection"])
