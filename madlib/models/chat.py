"""The general adapter: a transformers chat model that takes video, sound or both, through its own processor."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from transformers import BatchFeature, PreTrainedModel, ProcessorMixin
from transformers.video_utils import VideoMetadata

from madlib.answer import Given
from madlib.distortion import hears, sees
from madlib.errors import InputError
from madlib.extraction import MODALITY_WORDS
from madlib.media import SAMPLE_RATE, Clip
from madlib.models.adapter import Adapter, PreparedClip, too_long
from madlib.models.prompt import PLACEHOLDER, Prompt

DEFAULT_FRAMES = 16  # for a processor that states neither a count nor a rate


class ChatAdapter(Adapter):
    def prepare(self, clip: Clip, budget: int) -> PreparedClip:
        raise NotImplementedError
