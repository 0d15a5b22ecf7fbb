"""Membership inference: was this record in the training set?"""

from attacks.membership.loss import loss_attack
from attacks.membership.scoring import MembershipScore, score_membership

__all__ = ["MembershipScore", "loss_attack", "score_membership"]
