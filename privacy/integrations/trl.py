"""TRL's trainers, made private. Each takes its original's arguments, and `privacy` as `PrivateTrainer` does."""

from typing import Any

from privacy.errors import PrivacyError, install
from privacy.integrations import trl_loss
from privacy.integrations.trainer import PrivateTrainer

try:
    import datasets
    from trl import DPOTrainer, RewardTrainer, SFTTrainer
except ImportError as error:
    raise ImportError(f"The private trainers for TRL need {error.name}. {install('trl')}") from error

__all__ = ["PrivateDPOTrainer", "PrivateRewardTrainer", "PrivateSFTTrainer"]


class PrivateSFTTrainer(PrivateTrainer, SFTTrainer):
    """Supervised fine-tuning. A text or a conversation is one record, and its loss is the mean over its own tokens.

    >>> trainer = PrivateSFTTrainer("HuggingFaceTB/SmolLM2-135M-Instruct", train_dataset=conversations,
    ...                             peft_config=LoraConfig(), privacy={"target_epsilon": 3, "target_delta": 1e-5})
    """


class PrivateDPOTrainer(PrivateTrainer, DPOTrainer):
    """Direct preference optimization. A prompt with its two answers is one record. The reference model is public."""

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        """In a padded batch, how one pair's values are rounded would depend on the pairs beside it."""
        if self.args.world_size > 1 and not (getattr(dataset, "cache_files", True) and datasets.is_caching_enabled()):
            raise PrivacyError(
                f"The ranks share precomputed values through the cache of the {name} data set, which is in memory or "
                "has caching turned off. Set precompute_ref_log_probs=False; or leave caching on, and read the data "
                "set with datasets.load_from_disk from a folder that all ranks see."
            )
        return super()._precompute_ref_logps(dataset, name, 1 if name == "train" else batch_size)

    def compute_ref_log_probs(self, model: Any, inputs: Any) -> Any:
        with trl_loss.forgetting(model):
            return super().compute_ref_log_probs(model, inputs)


class PrivateRewardTrainer(PrivateTrainer, RewardTrainer):
    """Reward modelling. A preference pair is one record."""
