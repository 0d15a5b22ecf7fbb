"""Audits: attacks whose success bounds the privacy loss from below. Pass their results to `engine.report(audits=)`."""

from attacks.audit.canary import canary_audit
from attacks.audit.one_run import one_run_audit

__all__ = ["canary_audit", "one_run_audit"]
