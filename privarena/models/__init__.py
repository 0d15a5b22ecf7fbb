"""The models of conf/model, and the language models that edit and read texts."""

from typing import Any


def __getattr__(name: str) -> Any:
    """The networks, on first use, so that the modules for texts load without them."""
    if name not in ("mlp", "cnn", "resnet", "GCN", "GINE", "StockGNN", "PaperGCN", "PaperGAT", "Shape"):
        raise AttributeError(f"module 'privarena.models' has no attribute {name!r}")
    from privarena.models import networks

    return getattr(networks, name)
