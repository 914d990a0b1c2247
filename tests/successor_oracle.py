"""The plainest CAD, CaRe, SECRET and DoLa: stock transformers with hooks, no cache, and float64 arithmetic.

It imports nothing from madlib. Each method gives a function from the answer so far to the next token's scores.
"""

from contextlib import ExitStack
from functools import cache

import numpy as np
import torch
from oracle import ASSESS
from scipy.spatial.distance import jensenshannon
from scipy.special import expit, log_softmax, logsumexp, softmax

BRANCHES = ("av", "v", "a", "t")


def greedy(scores_after, steps=10):
    tokens, scores = [], []
    for _ in range(steps):
        scores.append(scores_after(tuple(tokens)))
        tokens.append(int(scores[-1].argmax()))
    return tokens, np.array(scores)


def mad_coefficients(w, gamma=2.5):
    c = dict.fromkeys(BRANCHES, 0.0)
    for kept, lost, weight in (("av", "a", "av"), ("av", "v", "av"), ("v", "t", "v"), ("a", "t", "a")):
        c[kept] += 1 + gamma * w[weight]
        c[lost] -= gamma * w[weight]
    return c


def cad_coefficients(w, p, choice_logits, gamma=2.5):
    c = mad_coefficients(w, gamma)
    relevance = {k: w[k] + w["av"] for k in "av"}
    total = sum(relevance.values())
    mixture = (relevance["a"] * p["a"] + relevance["v"] * p["v"]) / total
    divergences = jensenshannon(p["a"], p["v"], 2) ** 2 + jensenshannon(p["av"], mixture, 2) ** 2
    conflict = 2 * np.sqrt(relevance["a"] * relevance["v"]) / total * divergences / 2
    y = {name: z.argmax() for name, z in choice_logits.items()}
    q = {k: relevance[k] * np.diff(np.sort(softmax(choice_logits[k])))[-1] for k in "av"}
    followed = [k for k in "av" if y[k] == y["av"]]
    if len(followed) == 2:
        actionability = 0
    elif followed:
        actionability = max(0, q["av".replace(followed[0], "")] - q[followed[0]])
    else:
        actionability = min(q.values()) if y["a"] == y["v"] else max(q.values())
    if conflict > 0.05:
        moved = 10 * conflict * actionability * max(c["av"], 0)
        parts = np.maximum([c["a"], c["v"]], 0) if max(c["a"], c["v"]) > 0 else np.ones(2)
        c["av"] -= moved
        c["a"], c["v"] = [c["a"], c["v"]] + moved * parts / parts.sum()
    return c


class Successors:
    """`forward(branch, text, tokens)` is a stock pass, and gives the last position's logits.

    `video` and `audio` are the positions of their tokens in `av`, and `rows` those of the question.
    """

    def __init__(self, network, tokenizer, forward, question, choices, video, audio, rows):
        self.network, self.layers = network, network.get_decoder().layers
        self.forward, self.question = forward, question
        self.video, self.audio, self.rows = video, audio, rows
        words = [tokenizer.encode(word, add_special_tokens=False)[0] for word in ("both", "video", "audio")]
        self.weights, self.text_weights = (
            dict(zip(BRANCHES, softmax(forward(branch, ASSESS.format(question), ())[words]), strict=False))
            for branch in ("av", "t")
        )
        self.run = cache(self._run)
        self.first = {branch: self.run(branch, ())[0] for branch in BRANCHES}
        self.top = sorted({token for z in self.first.values() for token in np.argsort(z)[-20:]})
        texts = [tokenizer.decode([token]).removeprefix(" ").lower() for token in range(len(tokenizer))]
        spellings = [[token for token, text in enumerate(texts) if text == choice.lower()] for choice in choices]
        groups = spellings if len(choices) > 1 else [[token] for token in self.top]
        self.choice_logits = {name: np.array([logsumexp(z[ids]) for ids in groups]) for name, z in self.first.items()}

    def _run(self, branch, tokens, edit=None, barred=()):
        """The logits, and each layer's output. `edit(layer, states)` changes it in place."""
        outputs = []

        def after_layer(module, args, states):
            if edit:
                edit(len(outputs), states[0])
            outputs.append(states[0].clone())

        def before_attention(module, args, kwargs):
            length = kwargs["hidden_states"].shape[1]
            causal = torch.ones(1, 1, length, length, dtype=torch.bool).tril()
            mask = causal if kwargs["attention_mask"] is None else kwargs["attention_mask"].clone()
            for row in self.rows:
                mask[0, 0, row, list(barred)] = False
            return args, kwargs | {"attention_mask": mask}

        with ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_hook(after_layer))
                if barred:
                    hooks.enter_context(layer.self_attn.register_forward_pre_hook(before_attention, with_kwargs=True))
            return self.forward(branch, self.question, tokens).astype(float), outputs

    def linear(self, c):
        return lambda tokens: sum(c[branch] * self.run(branch, tokens)[0] for branch in c)

    def base(self):
        return self.linear({"av": 1})

    def mad(self):
        return self.linear(mad_coefficients(self.weights))

    def cad(self):
        p = {
            name: np.append(softmax(z)[self.top], np.delete(softmax(z), self.top).sum())
            for name, z in self.first.items()
        }
        return self.linear(cad_coefficients(self.weights, p, self.choice_logits))

    def reference(self):
        """CaRe's, or None if its gate is shut."""
        r = max(self.text_weights, key=self.text_weights.get)
        return r if self.choice_logits[r].argmax() != self.choice_logits["av"].argmax() else None

    def cf_select(self):
        return self.linear({self.reference() or "av": 1})

    def care(self):
        if not (r := self.reference()):
            return self.base()
        u = 2 * expit(np.diff(np.sort(self.choice_logits[r]))[-1]) - 1
        lo, hi = (0.2, 0.5) if u < 0.2 else (0.5, 0.8)
        theirs, last = self.run(r, ())[1], len(self.run("av", ())[1][0]) - 1

        def correct(layer, h):
            if (j := layer - len(self.layers) + 4) >= 1:
                h[last] += (lo + (hi - lo) * ((3 - j) / 2) ** 0.5) * (theirs[layer][-1] - h[last])

        return lambda tokens: self.run("av", tokens, correct)[0]

    def secret(self):
        count = sum(not getattr(layer.self_attn, "is_kv_shared_layer", False) for layer in self.layers)
        depth = min(round(25 * count / 28), count - 1)
        streams = self.video, self.audio
        required, other = streams if self.text_weights["v"] >= self.text_weights["a"] else streams[::-1]
        plus, minus = (self.run("av", (), barred=tuple(stream))[1][depth - 1] for stream in (other, required))

        def steer(layer, h):
            for row in self.rows if layer == depth - 1 else ():
                if (d := plus[row] - minus[row]).any():
                    h[row] += d * h[row].norm() / d.norm()

        return lambda tokens: self.run("av", tokens, steer)[0]

    def dola(self, c=None):
        c = c or {"av": 1}
        self.premature = []

        @torch.inference_mode()
        def scores(tokens):
            final, head = log_softmax(self.linear(c)(tokens)), self.network.get_output_embeddings()
            early = {
                n: log_softmax(sum(c[b] * head(self.run(b, tokens)[1][n - 1][-1]).double().numpy() for b in c))
                for n in range(len(self.layers) // 2, len(self.layers), 2)
            }
            self.premature.append(max(early, key=lambda n: jensenshannon(np.exp(early[n]), np.exp(final))))
            return np.where(np.exp(final) < 0.1 * np.exp(final).max(), -np.inf, final - early[self.premature[-1]])

        return scores

    def mad_dola(self):
        return self.dola({branch: value / 4 for branch, value in mad_coefficients(self.weights).items()})


def on_a_processor(oracle, question, choices, video, audio):
    """For an `Oracle`, whose prompts the stock processor makes."""
    streams = {"av": (video, audio), "v": (video, None), "a": (None, audio), "t": (None, None)}
    inputs = cache(lambda branch, text: oracle.inputs(text, *streams[branch]))
    ids, config = inputs("av", question)["input_ids"][0].tolist(), oracle.network.config
    video, audio = (
        [i for i, t in enumerate(ids) if t == mark] for mark in (config.video_token_id, config.audio_token_id)
    )
    tokenizer = oracle.processor.tokenizer
    start = max(video + audio) + 1
    while ids[start] in tokenizer.added_tokens_decoder:  # the markers that close the media
        start += 1

    def forward(branch, text, tokens):
        return oracle.next_logits(inputs(branch, text), list(tokens))

    return Successors(oracle.network, tokenizer, forward, question, choices, video, audio, range(start, len(ids) - 1))
