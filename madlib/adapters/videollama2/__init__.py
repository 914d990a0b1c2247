"""VideoLLaMA2.1-AV, from its published checkpoint as it is. Its own package does not run on current transformers."""

from madlib.adapters.videollama2.adapter import VideoLlama2Adapter

__all__ = ["VideoLlama2Adapter"]
