"""Reference models: the job's own defense and initial weights, trained again on halves of the candidates.

Only their logits are kept, under the release's hash, so every attack on that release shares them. They are the
attacker's work and as confidential as its scores, so they are charged to no ledger.
"""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from attacks.membership import reference_splits
from privacy.core.ranks import digest as digest_of
from privacy.files import replacing
from privarena.api import Remake
from privarena.attacks import stacking
from privarena.data.records import Records, Source
from privarena.errors import NotApplicableError, UsageError
from privarena.tasks.classification import ModelTask

FORMAT = 1
_MOST_STACKED = 16


@dataclass(frozen=True)
class References:
    remake: Remake
    training_size: int  # which is public

    @property
    def task(self) -> ModelTask:
        return self.remake.task

    def __call__(self, candidates: Records, others: Records, count: int) -> tuple[Tensor, np.ndarray]:
        """Logits [count, candidates, classes], and who was trained on whom. Each model also gets the same first
        `others`, up to the size of the true training set. Nothing here depends on who is a member."""
        blocks = self._blocks(count, candidates)
        inside = reference_splits(len(candidates), blocks[-1].stop + blocks[-1].stop % 2, self.task.seed)
        room = max(0, min(len(others), self.training_size - len(candidates) // 2))
        pool = candidates.joined(others.take(range(room)))
        digest = hashlib.sha256(f"{Source(pool, 0).fingerprint} {len(candidates)}".encode()).hexdigest()[:16]
        paths = {block: self.remake.folder / digest / f"{block.start}-{block.stop}.safetensors" for block in blocks}
        (self.remake.folder / digest).mkdir(parents=True, exist_ok=True)
        for patience in (0, -1):  # first whatever no other worker is training
            for block, path in paths.items():
                with suppress(Timeout), FileLock(path.with_suffix(".lock"), timeout=patience):
                    if not path.exists():
                        models = self._trained(pool, inside[block.start : block.stop], f"{digest} {block.start}", block)
                        logits = torch.stack([candidates.logits(model, self.task.device) for model in models])
                        with replacing(path) as file:
                            file.write(save({"logits": logits}, {"format": str(FORMAT), "sha256": digest_of([logits])}))
        logits = torch.cat([_read(path) for path in paths.values()])[:count]
        if logits[0].equal(logits[1]):  # which were trained on opposite halves
            raise NotApplicableError(
                "This attack needs reference models, and the defense gives the same model whatever it is trained on."
            )
        return logits, inside[:count]

    def _blocks(self, count: int, like: Records) -> list[range]:
        """Stacks have fixed bounds, so a model is the same whichever attack asked for it first."""
        if not stacking.pays(self.remake.defense, self.task.with_training_data(like)):
            return [range(number, number + 1) for number in range(count)]
        blocks = [range(2)]
        while (start := blocks[-1].stop) < count:
            blocks.append(range(start, start + min(start, _MOST_STACKED)))
        return blocks

    def _trained(self, pool: Records, inside: np.ndarray, name: str, block: range) -> list[nn.Module]:
        # With an odd number of candidates, the smaller half takes one of its own twice.
        size, extra = (
            int(max(inside.sum(1).max(), inside.shape[1] - inside.sum(1).min())),
            range(inside.shape[1], len(pool)),
        )
        subsets = [torch.tensor([*np.resize(np.flatnonzero(one), size), *extra]) for one in inside]
        if len(block) > 1:
            return stacking.trained(self.remake.defense, self.task, pool, subsets)  # type: ignore[arg-type]
        remake = replace(self.remake, task=replace(self.task, title=f"{self.task.title} reference {block.stop}"))
        return [remake(pool.take(subsets[0].tolist()), name)]


def _read(path: Path) -> Tensor:
    try:
        with safe_open(path, "pt") as file:
            if (found := (file.metadata() or {}).get("format")) != str(FORMAT):
                raise UsageError(f"{path} has format {found}; this version of Privarena reads format {FORMAT}.")
            logits = file.get_tensor("logits")
            if file.metadata().get("sha256", found := digest_of([logits])) != found:
                raise SafetensorError("its contents have changed")
            return logits
    except SafetensorError as error:
        raise UsageError(f"{path} is damaged. Delete it to train those reference models again.") from error
