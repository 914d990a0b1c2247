"""Training the demo model from nothing: first its video and audio encoders, then its language model."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from transformers import AutoProcessor, Qwen2_5OmniThinkerForConditionalGeneration

from madlib.adapters.loading import quiet
from madlib.adapters.qwen_omni import QwenOmniAdapter
from madlib.tools.synthetic.qwen_omni import Size, write_description, write_weights
from madlib.tools.training.encoders import Encoders
from madlib.tools.training.language import corpus, train_language

SIZE = Size(text=(96, 192, 6, 6), key_value_heads=6, vision=(64, 128, 2, 4), audio=(64, 128, 1, 4))
# Frames of 84 x 84 pixels, where the 7B takes 336 x 336 at the least.
RECIPE = {"min_pair_tokens": 9, "max_pair_tokens": 9, "min_image_tokens": 9, "max_image_tokens": 9}
DISCLAIMER = "The demo model shows the pipeline. Its results are no evidence about the paper's models."


def train(folder: Path, seed: int = 1, effort: float = 1.0) -> None:
    """Write a trained checkpoint to `folder`. `effort` scales the number of clips and of steps."""
    rng = np.random.default_rng(seed)
    with TemporaryDirectory() as scratch, torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        config = write_description(Path(scratch), SIZE, corpus(), media_recipe=RECIPE, disclaimer=DISCLAIMER)
        network = Qwen2_5OmniThinkerForConditionalGeneration(config)
        with quiet():
            adapter = QwenOmniAdapter(network, AutoProcessor.from_pretrained(scratch))
        encoders = Encoders(adapter)
        encoders.train(rng, effort)
        train_language(adapter, encoders, rng, effort)
        write_weights(Path(scratch), network.state_dict())
        shutil.copytree(scratch, folder, dirs_exist_ok=True)
