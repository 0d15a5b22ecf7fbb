"""A language model's settings, and the adversary and the editor that go with it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from attacks.text import ChatAdversary, LocalAdversary
from privacy.errors import require_extra
from privacy.text import InParts, Rewriter, ServerModel, SpanEditor
from privacy.text.inference import Adversary
from privacy.text.loop import Editor
from privarena.errors import UsageError

_SERVER = (
    "allow_remote",
    "key_variable",
    "context",
    "concurrency",
    "timeout",
    "retries",
    "token_budget",
    "thinking_tokens",
)


@dataclass
class Model:
    """With no `url` it runs in this process. `writes` says that it can write JSON and rewrite, as a server's does."""

    cache: Path
    device: str = "cpu"
    id: str | None = None
    url: str | None = None
    writes: bool | None = None
    allow_remote: bool = ServerModel.allow_remote
    key_variable: str | None = ServerModel.key_variable
    context: int = ServerModel.context
    concurrency: int = ServerModel.concurrency
    timeout: float = ServerModel.timeout
    retries: int = ServerModel.retries
    token_budget: int | None = ServerModel.token_budget
    thinking_tokens: int = ServerModel.thinking_tokens

    def __post_init__(self) -> None:
        require_extra("text", "rouge_score", "sacrebleu", "pycountry", "openai" if self.url else "transformers")
        if self.url is not None and self.id is None:
            raise UsageError("A server's url needs the name of its model too.")
        if self.url is not None and self.writes is False:
            raise UsageError("A server's model must write its answers, as its probabilities can't be read.")
        self.writes = self.url is not None or bool(self.writes)
        _ = self.backend

    @cached_property
    def backend(self) -> Any:
        if self.url is not None:
            return ServerModel(str(self.id), self.url, cache=self.cache, **{key: getattr(self, key) for key in _SERVER})
        from transformers.utils.logging import disable_progress_bar

        from privacy.text.local import DEFAULT, LocalModel

        disable_progress_bar()
        return LocalModel(str(self.id or DEFAULT), self.cache, self.device, self.context)

    def adversary(self, explain: bool = True) -> Adversary:
        return ChatAdversary(self.backend) if self.writes else LocalAdversary(self.backend, explain)

    @property
    def reader(self) -> Adversary:
        """The adversary that steers an anonymizer. One that scores an anonymizer never reads in parts."""
        return InParts(self.adversary() if self.writes else LocalAdversary(self.backend, only_cued=True))

    @property
    def editor(self) -> Editor:
        return self.rewriter if self.writes else SpanEditor(model=self.backend)

    @property
    def least_rouge(self) -> float:
        """In a short post, the clues can be a third of the words."""
        return 0.5

    @property
    def rewriter(self) -> Editor:
        if not self.writes:
            raise UsageError(
                "defense=rewrite needs a model that writes: a server's url, or a large one with writes=true."
            )
        return Rewriter(self.backend)


def is_same(one: str, other: str) -> bool:
    """A publisher's prefix and a server's tag make no other model."""
    return len({name.casefold().rstrip("/").rpartition("/")[2].removesuffix(":latest") for name in (one, other)}) == 1
