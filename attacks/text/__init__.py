"""Inferring an author's attributes from their texts, to see what an anonymizer leaves. It looks nobody up."""

from attacks.text.adversaries import ChatAdversary, LocalAdversary
from attacks.text.evaluation import Author, evaluate
from attacks.text.scoring import score_guess
from attacks.text.utility import utility

__all__ = ["Author", "ChatAdversary", "LocalAdversary", "evaluate", "score_guess", "utility"]
