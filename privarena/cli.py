"""The `privarena` command. Each subcommand imports what it needs, so that help starts at once."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from privacy.errors import PrivacyError
from privarena.commands._help import COMMANDS, wrapped
from privarena.errors import UsageError, suggestion

_KEPT = {
    "run": " Finished runs are kept, and the same command does the rest.",
    "synthesize": " If the generator was saved, the same command finishes from it.",
    "anonymize": " The model's answers are kept, and the same command does the rest.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 0, 1 if a run, a check, a text or a gate fails, or 2 for bad input."""
    arguments, words = _parsed([*(sys.argv[1:] if argv is None else argv)])
    try:
        command = import_module(f"privarena.commands.{arguments.command}")
        if arguments.command == "run":
            return command.run(words, arguments.multirun, arguments.config_dir, arguments.cfg)
        return command.run(*_folder_apart(words)) if arguments.command == "report" else command.run(words)
    except (UsageError, PrivacyError, OSError) as error:
        print(f"privarena: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("privarena: interrupted." + _KEPT.get(arguments.command, ""), file=sys.stderr)
        return 130


def _parsed(words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The command with its flags, and its other words."""
    parser = _parser()
    if not words:
        parser.exit(2, parser.format_help())
    if words[0] == "help":
        words = [*words[1:2], "--help"]
    if words[0] not in COMMANDS and not words[0].startswith("-"):
        hint = suggestion(words[0], COMMANDS)
        parser.exit(2, f"privarena: Unknown command {words[0]}.{hint} `privarena --help` lists the commands.\n")
    arguments, rest = parser.parse_known_args(words)
    for flag in (word for word in rest if word.startswith("-")):
        key, _, value = flag.lstrip("-").partition("=")
        hint = f"Keys take no dashes, as in {key.replace('-', '_')}={value or 'VALUE'}."
        hint = "Only `privarena run` sweeps." if key in ("m", "multirun") else hint
        listed = f"`privarena {arguments.command} --help` lists the keys."
        parser.exit(2, f"privarena: Unknown option {flag}. {hint} {listed}\n")
    return arguments, arguments.settings + rest


def _folder_apart(words: list[str]) -> tuple[Path, list[str]]:
    """The folder that `privarena report` reads and writes to, and its keys. A folder's name may hold a = too."""
    named = [word for word in words if "=" not in word or word.startswith("out=") or Path(word).is_dir()]
    if not named:
        raise UsageError("A folder of results is needed, as in: privarena report outputs/my")
    if any(word.startswith("out=") for word in named[1:]):
        raise UsageError(f"The report is written into the folder of its results, {named[0]}. Leave out= out.")
    keys = [*words]
    keys.remove(named[0])
    return Path(named[0] if Path(named[0]).is_dir() else named[0].removeprefix("out=")).expanduser(), keys


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="privarena",
        usage="privarena COMMAND [KEY=VALUE ...]",
        description="Train with differential privacy, attack what you trained, and report both.",
        epilog="`privarena COMMAND --help` lists a command's keys, with examples.",
    )
    parser.add_argument("--version", action="version", version=version("privarena"))
    commands = parser.add_subparsers(
        dest="command", required=True, title="commands", metavar="COMMAND", prog="privarena"
    )
    for name, about in COMMANDS.items():
        commands.add_parser(
            name,
            help=about.summary,
            usage=f"privarena {name} {about.usage}",
            description=wrapped(about.description),
            epilog=about.epilog(),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        ).add_argument("settings", nargs="*", default=[], help=argparse.SUPPRESS)
    run = commands.choices["run"]
    run.add_argument("-m", "--multirun", action="store_true", help="sweep, as in epsilon=1,3,8")
    run.add_argument("-cd", "--config-dir", type=Path, metavar="DIR", help="a folder of your own config groups")
    run.add_argument("-c", "--cfg", action="store_true", help="print the settings, and run nothing")
    return parser
