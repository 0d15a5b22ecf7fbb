"""Membership inference from synthetic records. Score the answers with `attacks.membership.score_membership`."""

from attacks.synthetic.neighbours import nearest_attack, shadow_attack
from attacks.synthetic.tables import density_attack

__all__ = ["density_attack", "nearest_attack", "shadow_attack"]
