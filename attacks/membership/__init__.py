"""Membership inference: was this record in the training set?"""

from attacks.membership.loss import loss_attack
from attacks.membership.quantile import quantile_attack
from attacks.membership.references import lira_attack, reference_splits, rmia_attack
from attacks.membership.scoring import MembershipScore, score_membership

__all__ = [
    "MembershipScore",
    "lira_attack",
    "loss_attack",
    "quantile_attack",
    "reference_splits",
    "rmia_attack",
    "score_membership",
]
