"""Membership inference from synthetic records. Score the answers with `attacks.membership.score_membership`."""

from attacks.synthetic.neighbours import nearest_attack, shadow_attack

__all__ = ["nearest_attack", "shadow_attack"]
