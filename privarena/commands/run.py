"""`privarena run`: check every job, run those that are missing, and sum up."""

import re
import shlex
import sys
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from omegaconf import OmegaConf

from privarena import results, settings
from privarena.commands.arguments import OTHER_NAME
from privarena.errors import UsageError, WorkerError
from privarena.results import Result
from privarena.runner import earlier, identity, overrides
from privarena.runner.job import Job, redacted
from privarena.settings import essence, flatten

_LISTS = ("data.drop", "data.classes")


def run(words: Sequence[str], multirun: bool, config_dir: Path | None, show: bool) -> int:
    try:
        done = execute(words, multirun, config_dir, show)[1]
    except WorkerError as error:
        print(
            f"privarena: the sweep stopped. {error}\nFinished runs are kept, and the same command does the rest.",
            file=sys.stderr,
        )
        return 1
    if done and all(result.status == "not_applicable" for result in done):
        raise UsageError(f"Nothing was measured, as no job was applicable. {done[0].reason}")
    return int(any(result.status == "failed" or result.refuted for result in done))


def execute(
    words: Sequence[str], multirun: bool, config_dir: Path | None, show: bool = False
) -> tuple[Path, list[Result]]:
    """Returns the folder, and the results of this command's jobs."""
    words = [word for word in words if not (show and word == "job")]  # Hydra writes --cfg job
    words = overrides.quote_paths(_for_hydra(words, multirun, config_dir), multirun)
    if config_dir is not None:
        if not config_dir.is_dir():
            raise UsageError(f"--config-dir {config_dir} is not a folder.")
        for own in config_dir.glob("*/*.yaml"):
            if files("privarena.conf").joinpath(own.parent.name, own.name).is_file():
                raise UsageError(f"{own} has the name of a shipped config, which Hydra would use instead. Rename it.")
        words.append(f"hydra.searchpath=[{overrides.quote(f'file://{config_dir.resolve()}')}]")
    plan = overrides.plan(words, multirun)
    if show:
        print("---\n".join(OmegaConf.to_yaml(redacted(config)) for config in plan.configs), end="")
        return Path(), []

    out = Path(str(plan.configs[0]["out"])).expanduser().absolute()  # read once: the default holds the time
    earlier.of.cache_clear()
    identity.forget()
    today = [
        Job(config | {"out": str(out)}, plan.is_sweep, own, config_dir)
        for config, own in zip(plan.configs, plan.jobs, strict=True)
    ]
    from privarena import reports
    from privarena.runner import (
        builder,
        launchers,  # slow to load, so plain mistakes come first
        picking,
        tuning,
    )

    builder.forget()
    jobs = [job.as_before() for job in today]
    pairs = ((flatten(essence(one.config)) for one in pair) for pair in zip(today, jobs, strict=True))
    if changed := {key for new, old in pairs for key in new | old if new.get(key) != old.get(key)}:
        print(
            f"An earlier version ran these jobs in {out}, so they keep its defaults for {', '.join(sorted(changed))}. "
            "For today's, choose another folder.",
            file=sys.stderr,
        )
    launchers.make_importable(config_dir)
    ledgers = {Path(path).expanduser() for job in jobs for path in settings.ledgers(job.config)}
    for job in jobs:
        job.check()
    tuned = tuning.settings(jobs) if any(job.config["tuning_runs"] is not None for job in jobs) else None
    if plan.sweeper != "basic" and (tuned or not jobs[0].config["data"].get("held_out")):
        raise UsageError("A sweeper tunes on validation accuracy, so it needs data.held_out, and no tuning_runs.")
    results.require_room(out, plan.is_sweep)
    for path in (path for path in ledgers if not path.exists()):
        print(f"There is no ledger at {path}, so a new one is started.", file=sys.stderr)
    work = launchers.Work(out, config_dir, Path.cwd())
    try:
        if plan.sweeper != "basic":
            folders = [out / "runs" / name for name in launchers.search(plan, work)]
        else:
            if tuned is None:
                launchers.launch([job for job in {job.id: job for job in jobs}.values() if not job.kept()], plan, work)
            elif not (jobs := tuning.run(jobs, tuned, out, lambda drawn: launchers.launch(drawn, plan, work))):
                print("The number of runs came out as 0, so there is nothing to release. Trying again costs more ε.")
                return out, []
            folders = [job.folder for job in jobs]
        if lost := sum(not (folder / results.FILE).exists() for folder in folders):
            raise WorkerError(f"{lost} jobs left no result. Do all workers see the same files, and {out}?")
    except (KeyboardInterrupt, OSError):
        for path in filter(Path.exists, ledgers):
            total = reports.ledger_total(path, jobs[0].config["delta"])
            print(f"{total} An unfinished run's steps stay charged, and DP-SGD resumes from them.", file=sys.stderr)
        raise

    found = [results.read(folder / results.FILE) for folder in folders]
    picking.restate(out, jobs[0].config.get("about"))
    if plan.is_sweep:
        reports.publish(out)
    else:
        reports.print_table(found)
        reports.print_cost(found[0])
        print(f"Result: {out / results.FILE}")
        if found[0].status == "ok":
            print(f"For a page with plots: {shlex.join(['privarena', 'report', str(out)])}")
    if not tuned and (releases := [folder / "release" for folder in folders if (folder / "release").exists()]):
        where = releases[0] if len(releases) == 1 else out / "runs" / "ID" / "release"
        print(f"For a reviewer: {where}, with privacy.html and privacy.json. ε covers nothing else here.")
    if plan.sweeper != "basic":
        best = max(found, key=lambda result: result.validation)
        print(f"Best of {len(found)} trials, at {best.validation:.1%} on validation:", best.command)
    for path in filter(Path.exists, ledgers):
        print(reports.ledger_total(path, jobs[0].config["delta"]))
    return out, found


def _for_hydra(words: Sequence[str], multirun: bool, config_dir: Path | None) -> list[str]:
    """With the other commands' keys and lists as a run's config has them. A user's own config keeps its own keys."""
    own = "\n".join(path.read_text(errors="replace") for path in config_dir.rglob("*.yaml")) if config_dir else ""
    found = []
    for key, equals, value in (word.partition("=") for word in words):
        is_other_name = key.startswith("target_") or OTHER_NAME.get(key, "").startswith("data.")
        is_renamed = is_other_name and key in OTHER_NAME and not re.search(rf"^{key}\s*:", own, re.MULTILINE)
        key = OTHER_NAME[key] if is_renamed else key
        if key in _LISTS and (is_renamed or not multirun) and re.fullmatch(r"""[^][()'"]+,[^][()'"]+""", value):
            value = f"[{value}]"
        found.append(key + equals + value)
    return found
