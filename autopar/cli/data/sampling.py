"""Sampling a continuation of a prompt. Its tokens are drawn without a tokenizer, which ranks are slow to load."""

import itertools
from collections.abc import Iterable, Iterator

import msgspec

from ...models import GPT, Llama, generate
from ..config import Sample
from .tokenizer import Tokenizer


class Draw(msgspec.Struct):
    """What a model needs to draw a sample, and once it has, the tokens."""

    prompt: list[int]
    stops: set[int]
    vocabulary: int
    drawn: list[int] = []

    @classmethod
    def of(cls, sample: Sample, tokenizer: Tokenizer) -> "Draw":
        ends = tokenizer.encode(list(tokenizer.turn_ends()), begins=False) if sample.chat else []
        stops = tokenizer.stops | {int(end[0]) for end in ends if len(end) == 1}
        return cls(tokenizer.encode_prompt(sample), stops, tokenizer.size)

    def tokens(self, model: GPT | Llama, sample: Sample, seed: int) -> Iterator[int]:
        """The tokens after the prompt, up to a stop token or the length limit."""
        settings = {"top_k": sample.top_k, "seed": seed, "vocabulary": self.vocabulary}
        tokens = generate(model, self.prompt, sample.length, temperature=sample.temperature, **settings)
        return itertools.takewhile(lambda token: token not in self.stops, tokens)

    def text(self, drawn: Iterable[int], sample: Sample, tokenizer: Tokenizer) -> Iterator[str]:
        """Stream the text of tokens that follow the prompt, in a chat up to the end of the turn."""
        tokens, ends = list(self.prompt), tokenizer.turn_ends() if sample.chat else set()
        # Decoded alone, a token may lose its space, or be half of a character or of a turn's end.
        starts = (end[:length] for end in ends for length in range(1, len(end)))
        unfinished = ("\N{REPLACEMENT CHARACTER}", *starts)
        yield "\n" if sample.chat else ""
        shown = len(text := tokenizer.decode(tokens))
        for token in drawn:
            tokens.append(token)
            text = tokenizer.decode(tokens)
            if found := [place for end in ends if (place := text.find(end, shown)) >= 0]:
                text = text[: min(found)]
                break
            if not text.endswith(unfinished):
                yield text[shown:]
                shown = len(text)
        yield text[shown:]
