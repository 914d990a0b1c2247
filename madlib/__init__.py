"""Modality-Adaptive Decoding (MAD) for audio-visual language models."""

import lazy_loader

__version__ = "0.3.0"
# The names in __init__.pyi are imported on first use: torch takes seconds, and replay does not need it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
