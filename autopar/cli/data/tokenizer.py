"""Tokenizers: bytes for a model trained from scratch, and its own subwords for a pretrained one."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ...models import GPT, Llama, generate
from ...models.pretrained import from_hub_extra, read_json
from ..config import Sample
from ..errors import CommandError
from .chat_template import NO_TEMPLATE, ChatTemplate
from .records import BadExample, Chat


class Bytes:
    size, unit = 256, "byte"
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

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="replace")


class Subwords:
    unit = "token"

    def __init__(self, folder: Path) -> None:
        file, tokenizers = folder / "tokenizer.json", from_hub_extra("tokenizers")
        if not file.exists():
            raise CommandError(
                f"{folder} has no tokenizer.json. In transformers, the tokenizer's save_pretrained(DIR) writes one."
            )
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise CommandError(f"{file} can't be read: {error}") from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._folder, self.size = folder, self._tokenizer.get_vocab_size()
        marked = self._tokenizer.encode("a")
        self._first = marked.ids[: sum(itertools.takewhile(bool, marked.special_tokens_mask))]
        # Tokenizers like Llama 2's put a space before any text, so a continuation is encoded after a line end.
        self._lead = "" if self.decode(self._ids("a") * 2) == "aa" else "\n"
        configs = [
            read_json(file)
            for name in ("config", "generation_config")
            if (file := folder / f"{name}.json").exists()
        ]
        ends = [config.get("eos_token_id") for config in configs]
        ends = [end for given in ends for end in (given if isinstance(given, list) else [given])]
        stops = [end for end in ends if isinstance(end, int) and 0 <= end < self.size]
        if not stops:
            raise CommandError(
                f"{folder / 'config.json'}: eos_token_id should be the id of the token that ends a text"
            )
        self.end, self.stops = stops[0], set(stops)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._folder)

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def encode(self, texts: Sequence[str], begins: bool) -> list[np.ndarray]:
        """Encode texts. One that `begins` gets the tokenizer's BOS token, if any; others are continuations."""
        first, lead = (self._first, "") if begins else ([], self._lead)
        encoded = self._tokenizer.encode_batch_fast([lead + text for text in texts], add_special_tokens=False)
        skipped = len(self._ids(lead))
        return [np.array(first + each.ids[skipped:], np.int32) for each in encoded]

    def encode_chat(self, chat: Chat) -> np.ndarray:
        """The chat's tokens up to the end of the last answer. One that isn't the assistant's is given as `~token`."""
        text = self._template.text(chat)
        answers = list(self._template.answers(chat, text))
        encoded = self._tokenizer.encode(text[: answers[-1].stop], add_special_tokens=False)
        counts = [any(end - 1 in answer for answer in answers) for _, end in encoded.offsets]
        return np.where(counts, encoded.ids, np.invert(encoded.ids))

    def encode_prompt(self, sample: Sample) -> list[int]:
        if not sample.chat:
            return self._first + self._ids(sample.prompt) or [self.end]
        try:
            return self._ids(self._template.text([{"role": "user", "content": sample.prompt}], True))
        except BadExample as error:
            raise CommandError(f"the prompt {error}") from None

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)


Tokenizer = Bytes | Subwords


def continuation(model: GPT | Llama, tokenizer: Tokenizer, sample: Sample, seed: int) -> Iterator[str]:
    """Stream the text that the model generates after the prompt, up to a stop token or the length limit."""
    tokens = tokenizer.encode_prompt(sample)
    yield "\n" if sample.chat else ""
    shown = len(text := tokenizer.decode(tokens))
    settings = {"top_k": sample.top_k, "seed": seed, "vocabulary": tokenizer.size}
    for token in generate(model, tokens, sample.length, temperature=sample.temperature, **settings):
        if token in tokenizer.stops:
            break
        tokens = [*tokens, token]
        # Decoded alone, a token may lose its space, or be half of a character.
        if not (text := tokenizer.decode(tokens)).endswith("\N{REPLACEMENT CHARACTER}"):
            yield text[shown:]
            shown = len(text)
    yield text[shown:]
