"""The demo: a small world of clips, and the Qwen2.5-Omni checkpoint that was trained on it."""

from madlib.demo.world import THINGS, Scene, random_scene

__all__ = ["THINGS", "Scene", "random_scene"]
