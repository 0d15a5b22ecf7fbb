"""TRL's trainers, made private. Each takes its original's arguments, and `privacy` as `PrivateTrainer` does."""

from privacy.errors import install
from privacy.integrations.trainer import PrivateTrainer

try:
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


class PrivateRewardTrainer(PrivateTrainer, RewardTrainer):
    """Reward modelling. A preference pair is one record."""
