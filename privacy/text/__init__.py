"""Anonymizing text with an adversary's feedback. `local` and `presidio` are slow to load; import them by name."""

from privacy.text.attributes import Attribute, attributes_of
from privacy.text.inference import Case, Inference
from privacy.text.loop import Anonymized, anonymize, rewrite
from privacy.text.masking import mask
from privacy.text.parts import InParts
from privacy.text.rewriter import Rewriter
from privacy.text.server import ServerModel
from privacy.text.spans import SpanEditor

__all__ = [
    "Anonymized",
    "Attribute",
    "Case",
    "InParts",
    "Inference",
    "Rewriter",
    "ServerModel",
    "SpanEditor",
    "anonymize",
    "attributes_of",
    "mask",
    "rewrite",
]
