"""A branch's chat prompt, cut in two: the part that is prefilled once, and the part that holds a question."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from madlib.adapters.kv_cache import KVCache
from madlib.common.errors import InputError
from madlib.options import History

PLACEHOLDER = "QZXQ"  # stands for the question while the prompt is laid out

Inputs = Callable[[list[int]], dict[str, Any]]


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[int, str]:
    return {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}


class BranchPrompt:
    """One branch of one clip.

    - `render` applies the chat template to a question and the earlier turns.
    - `tokens` is the prompt for PLACEHOLDER, with a placeholder token for each token of its media.
    - `media_token_ids` has those placeholder tokens' ids, for "video" and for "audio".
    - `inputs` gives the network's inputs for those tokens, or for any that differ only after the media.
    - `prefill` makes the KV cache of so many of the tokens. It is called only if the branch is run.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        render: Callable[[str, History], str],
        tokens: list[int],
        media_token_ids: Mapping[str, Collection[int]],
        inputs: Inputs,
        prefill: Callable[[int], KVCache],
    ) -> None:
        self.tokens, self.inputs = tokens, inputs
        self._tokenizer, self._render, self._prefill = tokenizer, render, prefill
        self._media_token_ids = media_token_ids
        special = special_tokens(tokenizer)
        self._special_text = re.compile("|".join(map(re.escape, special.values())))

        # Cut after the last special token before the question, because no tokenizer merges across one.
        cuts = (index + 1 for index in reversed(range(len(tokens))) if tokens[index] in special)
        self.prefill_length = next((cut for cut in cuts if PLACEHOLDER in self._decode(tokens[cut:])), 0)
        self._last_special = special[tokens[self.prefill_length - 1]] if self.prefill_length else ""
        self._after_cut = self._decode(tokens[self.prefill_length :]).rpartition(PLACEHOLDER)[0]
        self._head, _, self._tail = render(PLACEHOLDER, ()).rpartition(PLACEHOLDER)
        if self.question_tokens(PLACEHOLDER) != tokens[self.prefill_length :]:
            raise InputError("This model's chat template does not put the media before the question, as MAD needs.")

    @cached_property
    def kv_cache(self) -> KVCache:
        return self._prefill(self.prefill_length)

    def positions(self, stream: str) -> list[int]:
        """Where the tokens of "video" or of "audio" are."""
        if stream not in self._media_token_ids:
            raise InputError(f"This method needs the positions of the {stream}, and this model's config hides them.")
        ids = self._media_token_ids[stream]
        return [position for position, token in enumerate(self.tokens) if token in ids]

    def whole(self, question: str) -> list[int]:
        """Every token up to the start of the answer."""
        return self.tokens[: self.prefill_length] + self.question_tokens(question)

    def question_tokens(self, question: str, history: History = ()) -> list[int]:
        """The tokens from the cut to the start of the answer. Earlier turns are among them, so they need no prefill."""
        head, tail = self._head, self._tail
        if history:
            head, _, tail = self._render(PLACEHOLDER, history).rpartition(PLACEHOLDER)
            if not head.startswith(self._head):
                raise InputError("This model's chat template rewrites the first turn, so it takes no earlier turns.")
        before = self._after_cut + head.removeprefix(self._head)
        text = self._render(question, history).removeprefix(head).removesuffix(tail)  # some templates trim it
        if not self._special_text.search(text):
            return self._encode_after_cut(before + text + tail)

        # The question spells a special token, which must stay ordinary words. The template's own stay special.
        words_before = self._special_text.split(before)[-1]
        words_after = self._special_text.split(tail)[0]
        return [
            *self._encode_after_cut(before.removesuffix(words_before)),
            *self._encode(words_before + text + words_after, split_special_tokens=True),
            *self._encode(tail.removeprefix(words_after)),
        ]

    def _encode_after_cut(self, text: str) -> list[int]:
        """With the token before the cut, so that the tokenizer does not take this for the start of a document."""
        tokens = self._encode(self._last_special + text)
        return tokens[1:] if self._last_special else tokens

    def _encode(self, text: str, **options: bool) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, **options)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
