"""What a folder held when the command began, so that nothing that an earlier version made there is made again."""

import copy
import json
import shlex
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from privarena import results, settings
from privarena.results import Result
from privarena.runner.identity import RELEASE_KEYS

# Settings that have changed what a command does since they came in. A part that isn't given one behaves as before.
_NEW_DEFAULTS: list[tuple[str, str]] = [("defense", "automatic")]
_BY_HAND = {"optimizer": None, "max_grad_norm": 1.0, "clipping": "flat", "bands": 1, "average": 0, "batch_size": 64}


class Earlier:
    def __init__(self, out: Path) -> None:
        found = {}
        for path in (out / results.FILE, *sorted(out.glob(f"runs/*/{results.FILE}"))):
            with suppress(OSError, ValueError):  # the job that needs a damaged one says so
                found[path.parent] = results.read(path)
        self.private_releases = {result.release for result in found.values() if result.privacy}
        self._failed = {folder: one for folder, one in found.items() if one.status == "failed" and not one.privacy}
        self._by_command: dict[tuple[bool, str], Result] = {}
        self._by_settings: dict[tuple[bool, str], Result] = {}
        for result in found.values():
            is_seeded = result.config.get("insecure_noise_seed") is not None  # and the seed isn't stored
            if result.release and not is_seeded and result.versions.get("privarena") != version("privarena"):
                for whole in (False, True) if result.status == "ok" else (False,):
                    self._by_command[whole, _command(result.command, whole)] = result
                    self._by_settings[whole, _settings(result.config, result.inputs, whole)] = result

    def with_its_defaults(self, config: dict[str, Any], command: str) -> dict[str, Any]:
        """`config`, with the settings that an earlier version gave the same command, or the same release's.

        With the user's own configs or an interpolation, a difference may be the user's. Then only defaults that are
        known to have changed are put back.
        """
        for whole in (True, False) if config.get("insecure_noise_seed") is None else ():
            if result := self._by_command.get((whole, _command(command, whole))):
                if any(sign in one for sign in ("--config-dir", "${") for one in (command, result.command)):
                    return _with_changed_defaults(result.config, config)
                keys = [key for key in config if key in result.config and (whole or key != "attack")]
                return config | _moved_to({key: result.config[key] for key in keys}, config)
        return config

    def failures(self, config: dict[str, Any]) -> list[Path]:
        """The folders of jobs with these settings that failed with no private release."""
        return [folder for folder, result in self._failed.items() if result.config == config]

    def alike(self, config: dict[str, Any], inputs: dict[str, str], *, whole: bool) -> Result | None:
        """A result for the same job, or the same release, whose hash held a ledger or a budget."""
        return self._by_settings.get((whole, _settings(config, inputs, whole)))


of = cache(Earlier)


def _command(command: str, whole: bool) -> str:
    """The words that decide the job, or its release."""
    pairs = [word.lstrip("+").partition("=") for word in shlex.split(command) if "=" in word or word.startswith("~")]
    idle = (*settings.ACCOUNTS, "defense.ledger", "out", "offline", "data.offline", "sweeps", "data.root")
    kept = (f"{key}={value}" for key, _, value in pairs if key not in idle)
    return json.dumps(sorted(word for word in kept if whole or not word.startswith(("attack=", "attack."))))


def _with_changed_defaults(stored: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(config)
    if config["defense"].get("automatic") and "automatic" not in stored["defense"]:  # which left these out
        config["defense"] |= {
            key: stored["defense"].get(key, one) for key, one in _BY_HAND.items() if config["defense"].get(key) is None
        }
    if (config["model"].get("name"), stored["model"].get("name")) == ("small_mlp", "mlp"):  # a table's default model
        config["model"] = stored["model"]
    if config["defense"].get("form", "") is None and "form" in stored["defense"]:  # PFGuard's, which was "statistic"
        config["defense"]["form"] = stored["defense"]["form"]
    for group, key in _NEW_DEFAULTS:
        if key not in stored[group]:
            config[group].pop(key, None)
    return config


def _settings(config: dict[str, Any], inputs: dict[str, str], whole: bool) -> str:
    chosen = settings.chosen(settings.decisive(config), tuple(config) if whole else RELEASE_KEYS)
    hashes = {key: value for key, value in inputs.items() if whole or key != "attack.code"}
    return json.dumps([settings.essence(chosen), hashes], sort_keys=True)


def _moved_to(stored: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """`stored`, with today's locations and ledger."""
    today = {key: config[key] for key in stored if key in config and key in (*settings.LOCATIONS, *settings.ACCOUNTS)}
    groups = [key for key in ("data", "defense") if isinstance(stored.get(key), dict) and key in config]
    return stored | today | {key: _moved_to(stored[key], config[key]) for key in groups}
