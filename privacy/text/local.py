"""A Hugging Face model in this process. A small one can't write a usable reply, but it can rank endings."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from transformers import AutoModelForCausalLM, AutoTokenizer

from privacy.errors import PrivacyError, require_count
from privacy.text.cache import Cache
from privacy.text.chat import Reply, Request
from privacy.text.integers import has_fast_integers, quicken
from privacy.text.phrases import Phraser, Slot
from privacy.text.questions import Answer, Question, Reader

DEFAULT = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_PACK = 450  # tokens of texts and questions that are read together; each pays for attention to all the others
_QUESTION = 40  # about so many tokens
_BATCH = 8


@dataclass
class LocalModel:
    """`name` is a model on the Hugging Face hub, or a folder. It is loaded when it is first needed, from safetensors
    only, and none of its own code is run. `context` bounds a prompt's tokens; a longer one is never cut."""

    name: str = DEFAULT
    cache: str | os.PathLike[str] | None = None
    device: str = "cpu"
    context: int = 8192

    def __post_init__(self) -> None:
        require_count("context", self.context, least=256)

    def answer(self, asked: Sequence[tuple[str, Sequence[Question]]], explain: bool = False) -> list[Any]:
        """For each text, an `Answer` to each of its questions; or None, if the text is too long."""
        cache = Cache(self.cache)
        keys = [(self._identity, text, [asdict(one) for one in own], explain) for text, own in asked]
        found = [cache.get(*key[:-1], True) or cache.get(*key) for key in keys]
        packs: list[list[int]] = []
        size = _PACK
        todo = [number for number, one in enumerate(found) if one is None]
        # Phrases take a pass for each token, so those that need them are read together. So are texts that start alike.
        for number in sorted(todo, key=lambda n: (all(one.endings for one in asked[n][1]), asked[n][0])):
            length = len(self._reader.tokens(asked[number][0][: 100 * self._context]))
            if length + 4 * _QUESTION <= self._context:
                if (size := size + (own := length + _QUESTION * len(asked[number][1]))) > _PACK:
                    packs.append([])
                    size = own
                packs[-1].append(number)
        for pack in self._progress(packs):
            for number, answers in zip(pack, self._reader.answer([asked[one] for one in pack], explain), strict=True):
                found[number] = [asdict(answer) for answer in answers]
                cache.put(found[number], *keys[number])
        return [answers and [Answer(**answer) for answer in answers] for answers in found]

    def phrases(self, slots: Sequence[Slot]) -> list[list[tuple[str, float]]]:
        """For each slot, the likeliest general phrases with their log-probabilities."""
        return self._cached(
            "phrases", slots, [asdict(slot) for slot in slots], 24, lambda own: _phraser(self._reader).propose(own)
        )

    def likelihoods(self, asked: Sequence[tuple[str, Question]]) -> list[float]:
        """For each short text, the log-probability of its question's first ending."""
        keys = [(text, asdict(question)) for text, question in asked]
        return self._cached("likelihoods", asked, keys, 20, lambda own: self._reader.likelihoods(own))

    def _cached(
        self, kind: str, items: Sequence[Any], keys: list[Any], size: int, compute: Callable[[list[Any]], list[Any]]
    ) -> list[Any]:
        cache = Cache(self.cache)
        found = [cache.get(self._identity, kind, key) for key in keys]
        todo = [number for number, one in enumerate(found) if one is None]
        for batch in self._progress([todo[start : start + size] for start in range(0, len(todo), size)]):
            for number, answer in zip(batch, compute([items[one] for one in batch]), strict=True):
                found[number] = answer
                cache.put(answer, self._identity, kind, keys[number])
        return found

    def chat(self, requests: Sequence[Request]) -> list[Reply]:
        cache = Cache(self.cache)
        found = [cache.get(self._identity, asdict(request)) for request in requests]
        prompts = {number: self._prompt(requests[number]) for number, one in enumerate(found) if one is None}
        fit = [number for number, own in prompts.items() if len(own) + requests[number].most_tokens <= self._context]
        fit.sort(key=lambda number: len(prompts[number]))
        for batch in self._progress([fit[start : start + _BATCH] for start in range(0, len(fit), _BATCH)]):
            replies = self._generate([prompts[one] for one in batch], max(requests[one].most_tokens for one in batch))
            for number, reply in zip(batch, replies, strict=True):
                found[number] = asdict(reply)
                cache.put(found[number], self._identity, asdict(requests[number]))
        return [Reply(**one) if one else Reply("too_long") for one in found]

    def _prompt(self, request: Request) -> list[int]:
        head, tail = self._reader.around(request.system)
        return head + self._reader.tokens(request.user) + tail

    def _generate(self, prompts: list[list[int]], most_tokens: int) -> list[Reply]:
        network, tokenizer = self._reader.network, self._reader.tokenizer
        ends = torch.tensor(network.generation_config.eos_token_id or tokenizer.eos_token_id).flatten().tolist()
        width = max(map(len, prompts))
        written = network.generate(
            torch.tensor([[ends[0]] * (width - len(one)) + one for one in prompts], device=network.device),
            attention_mask=torch.tensor(
                [[0] * (width - len(one)) + [1] * len(one) for one in prompts], device=network.device
            ),
            max_new_tokens=most_tokens,
            do_sample=False,
            eos_token_id=ends,
            pad_token_id=ends[0],
        )
        return [
            Reply("ok" if one[-1] in ends else "cut_off", tokenizer.decode(one, skip_special_tokens=True))
            for one in written[:, width:].tolist()
        ]

    def _progress(self, batches: list[list[int]]) -> Any:
        console = Console(stderr=True)
        return track(batches, "Reading", console=console, transient=True, disable=not console.is_terminal)

    @cached_property
    def _identity(self) -> list[Any]:
        """A folder's files may be replaced, and then old answers must not be served."""
        files = sorted(os.scandir(self.name), key=lambda file: file.name) if os.path.isdir(self.name) else []
        return [self.name, [(file.name, file.stat().st_mtime_ns) for file in files]]

    @property
    def _reader(self) -> Reader:
        return _load(self.name, self.device, repr(self._identity))

    @property
    def _context(self) -> int:
        """Our own attention masks would override a sliding window, so texts must fit within one."""
        limits = (getattr(self._reader.config, key, None) for key in ("max_position_embeddings", "sliding_window"))
        return min([self.context, *filter(None, limits)])


def cpu_dtype() -> torch.dtype:
    native = torch.cpu.get_capabilities()
    return torch.bfloat16 if any(native.get(key) for key in ("avx512_bf16", "amx_bf16", "bf16")) else torch.float32


@lru_cache(maxsize=1)
def _phraser(reader: Reader) -> Phraser:
    return Phraser(reader.network, reader.tokenizer)


@lru_cache(maxsize=2)
def _load(name: str, device: str, _identity: str) -> Reader:
    dtype, in_integers = cpu_dtype() if device == "cpu" else torch.bfloat16, device == "cpu" and has_fast_integers()
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        network: Any = AutoModelForCausalLM.from_pretrained(
            name, dtype="auto" if in_integers else dtype, use_safetensors=True, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise PrivacyError(f"The model {name} can't be loaded: {str(error).splitlines()[0]}") from error
    network.to(device).eval().requires_grad_(False)
    if in_integers:  # from the weights as they are stored, as a copy in float32 would double the memory
        quicken(network)
        for parameter in network.parameters():
            parameter.data = parameter.data.to(dtype)
    return Reader(network, tokenizer)
