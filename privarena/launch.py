"""`privarena run`: check every job, let Hydra launch them, and sum up."""

import sys
import tempfile
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from privarena import overrides, results
from privarena.errors import UsageError
from privarena.job import Job, redacted


def run(words: Sequence[str], multirun: bool, config_dir: Path | None, show: bool) -> int:
    words = overrides.quote_paths([word for word in words if not (show and word == "job")])  # Hydra writes --cfg job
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
        return 0

    out = Path(str(plan.configs[0]["out"])).expanduser().absolute()  # read once: the default holds the time
    jobs = [Job(config | {"out": str(out)}, plan.is_sweep) for config in plan.configs]
    from privarena import assembly, reports, tuning  # slow to load, so plain mistakes come first

    assembly.forget()
    ledgers = {Path(path).expanduser() for job in jobs if (path := job.config["defense"].get("ledger"))}
    for job in jobs:
        job.check()
    tuned = tuning.settings(jobs) if any(job.config["tuning_runs"] is not None for job in jobs) else None
    results.require_room(out, plan.is_sweep)
    for path in (path for path in ledgers if not path.exists()):
        print(f"There is no ledger at {path}, so a new one is started.", file=sys.stderr)
    if tuned is None:
        _launch(words, out, plan.is_sweep)
    elif not (jobs := tuning.run(jobs, tuned, out)):
        print("The number of runs came out as 0, so there is nothing to release. Trying again would add to the cost.")
        return 0

    found = [results.read(job.folder / results.FILE) for job in jobs]
    if plan.is_sweep:
        reports.publish(out)
    else:
        reports.print_table(found)
        print(f"Result: {out / results.FILE}")
    for path in filter(Path.exists, ledgers):
        print(reports.ledger_total(path, jobs[0].config["delta"]))
    return int(any(result.status == "failed" or result.refuted for result in found))


def _launch(words: Sequence[str], out: Path, is_sweep: bool) -> None:
    # Hydra's own folders would record every override, a noise seed too, so they are thrown away.
    with tempfile.TemporaryDirectory() as scratch:
        words = [word for word in words if not word.startswith("out=")] + [f"out={overrides.quote(str(out))}"]
        words += [f"hydra.{kind}.dir={overrides.quote(scratch)}" for kind in ("run", "sweep")]
        with mock.patch.object(sys, "argv", ["privarena", *["--multirun"] * is_sweep, *words]):
            _job()


@hydra.main(version_base="1.3", config_path="pkg://privarena.conf", config_name="config")
def _job(config: DictConfig) -> None:
    Job(overrides.resolve(config), HydraConfig.get().mode == RunMode.MULTIRUN).run()
