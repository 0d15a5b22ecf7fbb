"""Keeping records apart while a TRL trainer prepares them, before the first step. This doesn't import TRL."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from privacy.core import randomness
from privacy.errors import PrivacyError
from privacy.integrations import trl_loss


class SeparateRecords(Any if TYPE_CHECKING else object):  # type: ignore[misc]
    """Overrides that only TRL's trainers call. `PrivateTrainer` has them, so every class that joins it to one does."""

    def _prepare_dataset(self, *args: Any, **kwargs: Any) -> Any:
        """TRL seeds the global generators with the public `seed` just before it formats the records. A function that
        picks a template at random would then go by each record's place, and one more record would change all."""
        given = getattr(self, "_formatting_func", None)
        if given is not None and any(isinstance(one, str) and one == "train" for one in (*args, *kwargs.values())):
            secret = partial(_with_secret_draws, given)
            args = tuple(secret if one is given else one for one in args)
            kwargs = {name: secret if one is given else one for name, one in kwargs.items()}
        return super()._prepare_dataset(*args, **kwargs)

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        """In a padded batch, one pair's values would depend on the pairs beside it. TRL's cache doesn't tell batch
        sizes apart, so these values get a key of their own."""
        import datasets

        if self.args.world_size > 1 and not (getattr(dataset, "cache_files", True) and datasets.is_caching_enabled()):
            raise PrivacyError(
                f"The ranks share precomputed values through the cache of the {name} data set, which is in memory or "
                "has caching turned off. Set precompute_ref_log_probs=False; or leave caching on, and read the data "
                "set with datasets.load_from_disk from a folder that all ranks see."
            )
        key: str = self._precompute_model_hash
        if name == "train":
            self._precompute_model_hash: str = f"{key}, one pair at a time"
        try:
            return super()._precompute_ref_logps(dataset, name, 1 if name == "train" else batch_size)
        finally:
            self._precompute_model_hash = key

    def compute_ref_log_probs(self, model: Any, inputs: Any) -> Any:
        with trl_loss.forgetting(model):
            return super().compute_ref_log_probs(model, inputs)


def _with_secret_draws(function: Callable[[Any], str], record: Any) -> str:
    with randomness.generators_kept():
        randomness.seed_all(randomness.SystemSource())
        return function(record)
