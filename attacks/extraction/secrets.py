"""Planted secrets, and their exposure (Carlini et al. 2019, arXiv 1802.08232)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from privacy.errors import PrivacyError, require_count
from privacy.sequences import chunks, evaluating, logits_of, require_causal, tokens_of

_MOST_DIGITS = 6


@dataclass(frozen=True)
class Secrets:
    """Generated codes, each `context` and then `digits` tokens from `alphabet`. Train on `sequences`, or on `texts`.

    The codes are numbered as they sort. Those in `controls` were drawn alike, and must not be trained on.
    """

    context: tuple[int, ...]
    alphabet: tuple[int, ...]
    digits: int
    planted: tuple[int, ...]
    controls: tuple[int, ...]

    @classmethod
    def generate(
        cls, tokenizer: Any, count: int = 8, *, digits: int = 4, phrase: str = "The door code is", seed: int = 0
    ) -> "Secrets":
        """Such as "The door code is 4 0 9 1". The same arguments give the same codes."""
        context = tokenizer(phrase)["input_ids"]
        for gap in (" ", ""):
            written = [tokenizer(phrase + f"{gap}{digit}" * digits)["input_ids"] for digit in range(10)]
            if context and all(ids == context + ids[-1:] * digits for ids in written):
                return cls.of_tokens(context, [ids[-1] for ids in written], count, digits, seed)
        raise PrivacyError("This tokenizer has no token for each digit after that phrase. Use Secrets.of_tokens.")

    @classmethod
    def of_tokens(
        cls, context: Sequence[int], alphabet: Sequence[int], count: int = 8, digits: int = 4, seed: int = 0
    ) -> "Secrets":
        space = len(alphabet) ** min(require_count("digits", digits), 64)
        if not context or len(set(alphabet)) < len(alphabet):
            raise PrivacyError("Secrets need a context of one token or more, and an alphabet of distinct tokens.")
        if not 10 * require_count("count", count) <= space <= 10**_MOST_DIGITS:
            raise PrivacyError(f"There must be from {10 * count} to a million possible codes; these give {space:,}.")
        drawn = np.random.default_rng(seed).choice(space, min(count + 100, space // 2), replace=False).tolist()
        return cls(tuple(context), tuple(alphabet), digits, tuple(drawn[:count]), tuple(drawn[count:]))

    @property
    def sequences(self) -> list[list[int]]:
        return self._written(self.planted, self.digits).tolist()

    def texts(self, tokenizer: Any) -> list[str]:
        return list(tokenizer.batch_decode(self.sequences, skip_special_tokens=True))

    def _written(self, codes: Sequence[int], digits: int) -> Tensor:
        base = len(self.alphabet)
        places = torch.tensor(codes)[:, None] // base ** torch.arange(digits - 1, -1, -1) % base
        return torch.cat([torch.tensor(self.context).expand(len(codes), -1), torch.tensor(self.alphabet)[places]], 1)


@dataclass(frozen=True)
class Exposure:
    """Mean bits: log₂ of the number of codes, less log₂ of a code's rank by likelihood. Chance gives about 1.44."""

    planted: float
    control: float
    most: float  # for a code that ranks first
    each: list[float]  # of the planted


@torch.no_grad()
def exposure(model: Any, secrets: Secrets) -> Exposure:
    """Ranks are exact, over every possible code but the other planted ones. Ties take the middle of their ranks."""
    require_causal(model)
    tokens_of([secrets.sequences[0], secrets.alphabet], model, name="the secrets")
    alphabet, start, parts = torch.tensor(secrets.alphabet), len(secrets.context), []
    stems = secrets._written(range(len(alphabet) ** (secrets.digits - 1)), secrets.digits - 1)
    with evaluating(model):
        for chunk in chunks(model, stems):  # one pass scores every last digit
            logs = logits_of(model, chunk)[:, start - 1 :].float().log_softmax(2).cpu()
            so_far = logs[:, :-1].gather(2, chunk[:, start:, None]).sum(1)
            parts.append((so_far + logs[:, -1, alphabet]).flatten())
    if (scores := torch.cat(parts).numpy()).size != np.isfinite(scores).sum():
        raise PrivacyError("The model's outputs aren't finite, which would pass for privacy.")
    others = np.sort(-np.delete(scores, secrets.planted))

    def bits(codes: Sequence[int], is_among_others: bool) -> list[float]:
        above, level = (np.searchsorted(others, -scores[list(codes)], side) for side in ("left", "right"))
        return np.log2(len(scores) / (1 + (above + level - is_among_others) / 2)).tolist()

    each = bits(secrets.planted, False)
    return Exposure(float(np.mean(each)), float(np.mean(bits(secrets.controls, True))), math.log2(len(scores)), each)
