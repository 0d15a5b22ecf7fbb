"""The `privarena` command. Each subcommand imports what it needs, so that help starts at once."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from privacy.errors import PrivacyError
from privarena.errors import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 1 if a run failed, or 2 for a mistake in the input."""
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest and (not hasattr(arguments, "settings") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        if arguments.command == "run":
            from privarena import launch

            return launch.run(arguments.settings + rest, arguments.multirun, arguments.config_dir, arguments.cfg)
        from privarena.reports import publish

        publish(arguments.folder)
    except (UsageError, PrivacyError, OSError) as error:
        print(f"privarena: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("privarena: interrupted. Finished runs are kept.", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="privarena", description="Train with differential privacy, attack what you trained, and report both."
    )
    parser.add_argument("--version", action="version", version=version("privarena"))
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser(
        "run",
        help="pair defenses with attacks",
        description="Pair a defense with an attack. With -m, sweep over every combination of the listed values.",
        epilog=_choices(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    run.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="a Hydra override")
    run.add_argument("-m", "--multirun", action="store_true", help="sweep, as in epsilon=1,3,8")
    run.add_argument("-cd", "--config-dir", type=Path, metavar="DIR", help="a folder of your own config groups")
    run.add_argument("-c", "--cfg", action="store_true", help="print the settings, and run nothing")

    report = commands.add_parser("report", help="rebuild results.csv and report.html from stored results")
    report.add_argument("folder", type=Path, metavar="DIR")
    return parser


def _choices() -> str:
    lines = ["choices:"]
    for group in ("data", "model", "defense", "attack", "experiment"):
        names = [file.name for file in files("privarena.conf").joinpath(group).iterdir()]
        lines.append(f"  {group}={' | '.join(sorted(name[:-5] for name in names if name.endswith('.yaml')))}")
    lines += [
        "  epsilon=3 delta=1e-5 seed=0 epochs=N batch_size=N data.root=DIR out=DIR",
        "\nexample:\n  privarena run -m defense=none,disk epsilon=1,8 out=outputs/first",
    ]
    return "\n".join(lines)
