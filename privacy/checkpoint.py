"""The checkpoint file: tensors and plain values only, so that reading one runs no code."""

import os
import pickle
from typing import IO, Any

import torch

from privacy.errors import PrivacyError
from privacy.files import replacing

FORMAT = 1
_KEY = "privarena_format"
OPACUS_KEY = "privacy_accountant_state_dict"  # the accountant's state; Opacus writes no ledger beside it
File = str | os.PathLike[str] | IO[bytes]


def write(path: File, contents: dict[str, Any], options: dict[str, Any]) -> None:
    contents = {**contents, _KEY: FORMAT}
    if not isinstance(path, str | os.PathLike):
        torch.save(contents, path, **options)
        return
    with replacing(path) as file:
        torch.save(contents, file, **options)
        file.flush()
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
            raise PrivacyError(
                f"The checkpoint would hold {', '.join(unsafe)}, which load_checkpoint won't unpickle. "
                "Keep to tensors and plain Python values."
            )


def read(path: File, options: dict[str, Any]) -> dict[str, Any]:
    try:
        contents = torch.load(path, **{"map_location": "cpu", **options, "weights_only": True})
    except (FileNotFoundError, PermissionError):
        raise
    except (pickle.UnpicklingError, EOFError, LookupError, OSError, RuntimeError, ValueError) as error:
        raise PrivacyError(f"{path} is damaged, or holds more than tensors and plain values.") from error
    if isinstance(contents, dict) and _KEY not in contents and contents.keys() >= {OPACUS_KEY, "module_state_dict"}:
        return contents
    if isinstance(contents, dict) and _KEY not in contents and "param_groups" in contents:
        raise PrivacyError(
            f"{path} is an optimizer's state, and wasn't written by save_checkpoint. Load it with "
            "optimizer.load_state_dict, or give its folder to a trainer as resume_from_checkpoint."
        )
    if not isinstance(contents, dict) or _KEY not in contents:
        raise PrivacyError(f"{path} wasn't written by save_checkpoint, so it has no ledger to resume from.")
    if contents[_KEY] != FORMAT:
        raise PrivacyError(f"{path} has checkpoint format {contents[_KEY]!r}; this version reads format {FORMAT}.")
    return contents


def has_history_apart(contents: dict[str, Any]) -> bool:
    """Whether the accountant's state is more than the checkpoint's ledger in Opacus's form."""
    state = contents.get(OPACUS_KEY)
    is_same = isinstance(state, dict) and "ledger" in contents and state.get("ledger") == contents["ledger"]
    return OPACUS_KEY in contents and not is_same
