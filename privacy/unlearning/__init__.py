"""Making a language model stop repeating known sequences. None of it carries a guarantee."""

from privacy.unlearning.methods import unlearn

__all__ = ["unlearn"]
