"""Questions whose answer is yes, for the tests of scoring."""

import numpy as np
import pandas as pd

from madlib.benchmarks.question import YES_NO
from madlib.runs.replies import Judge, Replies


def questions(clips):
    table = pd.DataFrame({"clip": clips, "choices": [YES_NO] * len(clips)})
    return table.assign(group="g", label="yes", form="yes-no", prompt="Is it?", instruction="")


def verdicts(texts):
    replies = Replies.blank(np.full(len(texts), None))
    replies.texts[:] = texts
    return Judge(questions(range(len(texts))))(replies)
