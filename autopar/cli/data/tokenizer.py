"""Tokenizers: bytes for a model trained from scratch, and its own subwords for a pretrained one."""

import datetime
import functools
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...models.pretrained import from_hub_extra, read_json
from ..config import Sample
from ..errors import CommandError
from .chat_template import NO_TEMPLATE, ChatTemplate
from .messages import Chat
from .readers import BadExample


class Bytes:
    size, unit, can_chat = 256, "byte", False
    end = 0
    """The end-of-text token, which follows each example."""

    def __init__(self, knows_examples: bool) -> None:
        self.stops = {self.end} if knows_examples else set()
        self._knows_examples = knows_examples

    def encode(self, texts: Sequence[str], begins: bool) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]

    def encode_chat(self, chat: Chat) -> np.ndarray:
        raise CommandError(NO_TEMPLATE)

    def encode_prompt(self, sample: Sample) -> list[int]:
        if sample.chat:
            raise CommandError(NO_TEMPLATE)
        if self._knows_examples:
            return list(sample.prompt.encode()) or [self.end]
        return list(f"\n{sample.prompt}".encode())

    def turn_ends(self) -> set[str]:
        return set()

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="replace")


class Subwords:
    """The tokenizer that transformers makes of a model's folder."""

    unit = "token"

    def __init__(self, folder: Path, now: datetime.datetime | None = None, as_saved: bool = False) -> None:
        """`now` is for a chat template that writes the date.

        `as_saved` takes tokenizer.json as it is, where the folder's class of tokenizer would rebuild it.
        """
        if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
            raise CommandError(
                f"{folder} has no tokenizer.json. In transformers, the tokenizer's save_pretrained(DIR) writes one."
            )
        # Otherwise it warns that it has no PyTorch for its models.
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        library = from_hub_extra("transformers")
        options = {"local_files_only": True, "trust_remote_code": False}
        try:
            self._tokenizer: Any = (
                None if as_saved else library.AutoTokenizer.from_pretrained(folder, **options)
            )
            # Of another kind of vocabulary than its own, a class makes a tokenizer that gives no tokens.
            if self._tokenizer is None or not self._ids(["a"])[0]:
                self._tokenizer = library.PreTrainedTokenizerFast.from_pretrained(folder, **options)
        except Exception as error:  # the library raises nothing narrower
            raise CommandError(f"the tokenizer in {folder} can't be read: {error}") from None
        self._now, self.can_chat = now or datetime.datetime.now(), bool(self._tokenizer.chat_template)
        marked = self._tokenizer("a", return_special_tokens_mask=True)
        self._first = marked["input_ids"][: sum(itertools.takewhile(bool, marked["special_tokens_mask"]))]
        # Tokenizers like Llama 2's put a space before any text, so a continuation is encoded after a line end.
        self._lead = "" if self.decode(self._ids(["a"])[0] * 2) == "aa" else "\n"
        configs = [
            read_json(file)
            for name in ("config", "generation_config")
            if (file := folder / f"{name}.json").exists()
        ]
        # The model may lack some added tokens, as Gemma 3's text model lacks the one for images.
        self.size = min([len(self._tokenizer), *filter(None, (each.get("vocab_size") for each in configs))])
        if self._tokenizer.vocab_size > self.size:
            raise CommandError(
                f"{folder}: the tokenizer has {len(self._tokenizer)} tokens, but the model {self.size}"
            )
        ends = [*(config.get("eos_token_id") for config in configs), self._tokenizer.eos_token_id]
        ends = [end for given in ends for end in (given if isinstance(given, list) else [given])]
        stops = [end for end in ends if isinstance(end, int) and 0 <= end < self.size]
        if not stops:
            raise CommandError(
                f"{folder / 'config.json'}: eos_token_id should be the id of the token that ends a text"
            )
        self.end, self.stops = stops[0], set(stops)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer, self._now)

    def _ids(self, texts: list[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self._tokenizer(texts, **options)["input_ids"] if texts else []

    def _known(self, tokens: np.ndarray) -> np.ndarray:
        if (last := int(np.maximum(tokens, ~tokens).max(initial=0))) >= self.size:
            raise CommandError(
                f"the text has {self.decode([last])!r}, which the tokenizer makes token {last}, but the model has "
                f"only {self.size}. Remove it, or call resize_token_embeddings on the model in transformers."
            )
        return tokens

    def encode(self, texts: Sequence[str], begins: bool) -> list[np.ndarray]:
        """Encode texts. One that `begins` gets the tokenizer's BOS token, if any; others are continuations."""
        first, lead = (self._first, "") if begins else ([], self._lead)
        of_lead, *encoded = self._ids([lead, *(lead + text for text in texts)])
        return [self._known(np.array(first + ids[len(of_lead) :], np.int32)) for ids in encoded]

    def encode_chat(self, chat: Chat) -> np.ndarray:
        """The chat's tokens. One that the loss doesn't count is given as `~token`."""
        return self._known(self._template.tokens(chat))

    def encode_prompt(self, sample: Sample) -> list[int]:
        if not sample.chat:
            return self.encode([sample.prompt], begins=True)[0].tolist() or [self.end]
        try:
            return self._known(np.array(self._template.prompt(sample.prompt), np.int32)).tolist()
        except BadExample as error:
            raise CommandError(f"the prompt {error}") from None

    def turn_ends(self) -> set[str]:
        """The texts that end an answer in a chat."""
        try:
            return self._template.turn_ends()
        except BadExample:  # a template for prompts alone
            return set()

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)


Tokenizer = Bytes | Subwords
