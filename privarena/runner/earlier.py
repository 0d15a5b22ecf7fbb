"""What a folder held when the command began, so that nothing that an earlier version made there is made again."""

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


class Earlier:
    def __init__(self, out: Path) -> None:
        found = []
        for path in (out / results.FILE, *sorted(out.glob(f"runs/*/{results.FILE}"))):
            with suppress(OSError, ValueError):  # the job that needs a damaged one says so
                found.append((results.read(path), path.stat().st_mtime))
        self.private_releases = {result.release for result, _ in found if result.privacy}
        self._by_command: dict[tuple[bool, str], tuple[Result, float]] = {}
        self._by_settings: dict[tuple[bool, str], Result] = {}
        for result, written in found:
            is_seeded = result.config.get("insecure_noise_seed") is not None  # and the seed isn't stored
            if result.release and not is_seeded and result.versions.get("privarena") != version("privarena"):
                for whole in (False, True) if result.status == "ok" else (False,):
                    self._by_command[whole, _command(result.command, whole)] = result, written
                    self._by_settings[whole, _settings(result.config, result.inputs, whole)] = result

    def with_its_defaults(self, config: dict[str, Any], command: str, config_dir: Path | None) -> dict[str, Any]:
        """`config`, with the settings that an earlier version gave the same command, or the same release's.

        Where the user's own configs have changed since, so may have the command's meaning.
        """
        edited = max((one.stat().st_mtime for one in config_dir.glob("*/*.yaml")), default=0) if config_dir else 0
        for whole in (True, False) if config.get("insecure_noise_seed") is None else ():
            result, written = self._by_command.get((whole, _command(command, whole)), (None, 0))
            if result and written >= edited:
                keys = [key for key in config if key in result.config and (whole or key != "attack")]
                return config | _moved_to({key: result.config[key] for key in keys}, config)
        return config

    def alike(self, config: dict[str, Any], inputs: dict[str, str], *, whole: bool) -> Result | None:
        """A result for the same job, or the same release, whose hash held a ledger or a budget."""
        return self._by_settings.get((whole, _settings(config, inputs, whole)))


of = cache(Earlier)


def _command(command: str, whole: bool) -> str:
    """The words that decide the job, or its release."""
    pairs = [word.lstrip("+").partition("=") for word in shlex.split(command) if "=" in word]
    idle = (*settings.ACCOUNTS, "out", "offline", "sweeps", "root")
    kept = (f"{key}={value}" for key, _, value in pairs if key.rpartition(".")[2] not in idle)
    return json.dumps(sorted(word for word in kept if whole or not word.startswith(("attack=", "attack."))))


def _settings(config: dict[str, Any], inputs: dict[str, str], whole: bool) -> str:
    chosen = settings.chosen(settings.decisive(config), tuple(config) if whole else RELEASE_KEYS)
    hashes = {key: value for key, value in inputs.items() if whole or key != "attack.code"}
    return json.dumps([settings.essence(chosen), hashes], sort_keys=True)


def _moved_to(stored: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """`stored`, with today's locations and ledger."""
    today = {key: config[key] for key in stored if key in config and key in (*settings.LOCATIONS, *settings.ACCOUNTS)}
    groups = [key for key in ("data", "defense") if isinstance(stored.get(key), dict) and key in config]
    return stored | today | {key: _moved_to(stored[key], config[key]) for key in groups}
