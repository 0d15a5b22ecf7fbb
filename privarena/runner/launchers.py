"""Handing jobs to one of Hydra's launchers or sweepers. Workers share nothing but the folder `out`."""

import itertools
import os
import secrets
import site
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

from hydra import compose, initialize_config_module
from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobStatus
from hydra.types import HydraContext
from joblib import cpu_count, effective_n_jobs
from omegaconf import DictConfig, OmegaConf

from privarena import results
from privarena.errors import UsageError, WorkerError
from privarena.runner import overrides
from privarena.runner.job import Job


@dataclass(frozen=True)
class Work:
    """What a worker calls with each job's config. It returns the validation accuracy, for a sweeper to maximise."""

    out: Path
    config_dir: Path | None
    folder: Path  # where the command was given, which relative paths start from
    threads: int | None = None
    log: Path | None = None  # gets an empty file for each job

    def __call__(self, config: DictConfig) -> float:
        import torch

        os.chdir(self.folder)
        make_importable(self.config_dir)
        if self.threads:
            torch.set_num_threads(self.threads)
        words = list(HydraConfig.get().overrides.task)
        job = Job(overrides.resolve(config) | {"out": str(self.out)}, True, words, self.config_dir).as_before()
        if self.log:  # a sweeper chose these settings, so nothing has checked them yet
            job.check()
            (self.log / job.id).touch()
        job.run()
        return float(results.read(job.folder / results.FILE).validation)


def make_importable(config_dir: Path | None) -> None:
    """A user's modules may lie beside their configs, or where the command is given. Installed ones come first."""
    sys.path.extend(path for one in (config_dir, Path()) if one and (path := str(one.resolve())) not in sys.path)


def launch(jobs: Sequence[Job], plan: overrides.Plan, work: Work) -> None:
    for job in jobs:  # so that a report can tell which never finished
        job.folder.mkdir(parents=True, exist_ok=True)
    if plan.launcher == "basic":
        for job in jobs:
            job.run()
        return
    if not (jobs := _spread(jobs)):
        return
    with _session(plan, work, len(jobs)) as parts:
        launcher = Plugins.instance().instantiate_launcher(**parts)
        size = cpu_count() if plan.launcher == "submitit_local" else len(jobs)  # which would start them all at once
        for start in range(0, len(jobs), size):
            for returned in launcher.launch(
                [overrides.job_words(job.words) for job in jobs[start : start + size]], start
            ):
                if returned.status == JobStatus.FAILED:
                    _ = returned.return_value  # raises what the worker did


def search(plan: overrides.Plan, work: Work) -> list[str]:
    """Let the sweeper choose the jobs, and return their ids."""
    with tempfile.TemporaryDirectory(dir=work.out, prefix=".trials-") as log:
        with _session(plan, replace(work, log=Path(log)), 0) as parts:
            sweeper = parts["config"].hydra.sweeper
            if plan.sweeper == "optuna":
                sweeper.direction = "maximize"
                if sweeper.sampler.get("seed", 0) is None:  # the same trials again, so that a search resumes
                    sweeper.sampler.seed = 0
            Plugins.instance().instantiate_sweeper(**parts).sweep(overrides.job_words(plan.words))
        return sorted(path.name for path in Path(log).iterdir())


def _spread(jobs: Sequence[Job]) -> list[Job]:
    """Each release's first job goes before any second one, so that no worker waits for another's training."""
    turns: dict[str, Iterator[int]] = defaultdict(itertools.count)
    return sorted(jobs, key=lambda job: next(turns[job.release]))


@contextmanager
def _session(plan: overrides.Plan, work: Work, count: int) -> Iterator[dict[str, Any]]:
    # Hydra's own folders record every override, a noise seed too, so they are thrown away.
    with (
        tempfile.TemporaryDirectory(dir=work.out, prefix=".hydra-", ignore_cleanup_errors=True) as scratch,
        initialize_config_module("privarena.conf", version_base="1.3"),
    ):
        places = [f"hydra.{kind}.dir={overrides.quote(scratch)}" for kind in ("run", "sweep")]
        config = compose("config", [*plan.jobs[0], *places], return_hydra_config=True)
        HydraConfig.instance().set_config(config.copy())
        OmegaConf.set_readonly(config.hydra, False)
        if plan.launcher == "ray":  # which adds keys of its own
            OmegaConf.set_struct(config.hydra.launcher.ray.init, False)
        threads = _threads(plan.launcher, config.hydra.launcher, count or config.hydra.sweeper.get("n_jobs", 1))
        context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks(config))
        try:
            is_new = plan.launcher == "ray" and not (
                config.hydra.launcher.ray.init.get("address") or os.environ.get("RAY_ADDRESS")
            )
            with mock.patch.dict(os.environ, _own_cluster(config.hydra.launcher.ray.init, scratch) if is_new else {}):
                yield {"hydra_context": context, "task_function": replace(work, threads=threads), "config": config}
        except UsageError:
            raise
        except Exception as error:
            raise WorkerError(f"{type(error).__name__}: {str(error).strip()[-2000:]}") from error
        finally:
            if plan.launcher == "ray" and "ray" in sys.modules:
                sys.modules["ray"].shutdown()


def _own_cluster(init: DictConfig, scratch: str) -> dict[str, str]:
    """Returns the environment for a new Ray cluster that talks to nothing outside this machine.

    It runs any code that reaches it, so it listens on the loopback. Even with usage reports off, Ray asks the clouds'
    metadata services where it is, unless its home folder holds a cluster's config. Jobs keep the real home.
    """
    Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
    init.address = "local"
    OmegaConf.update(init, "include_dashboard", init.get("include_dashboard", False), force_add=True)
    OmegaConf.update(init, "runtime_env.env_vars.HOME", str(Path.home()), force_add=True)
    switches = dict.fromkeys(["RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"], "0")
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}  # or the home folder would hold it
    return switches | token | {"HOME": scratch, "PYTHONUSERBASE": site.getuserbase()}


def _threads(name: str, launcher: DictConfig, jobs: int) -> int | None:
    if name == "joblib":
        return max(1, cpu_count() // min(jobs, effective_n_jobs(launcher.n_jobs)))
    if name == "ray":
        return max(1, int(launcher.ray.remote.get("num_cpus", 1)))
    if name.startswith("submitit"):
        return launcher.cpus_per_task or (max(1, cpu_count() // jobs) if name == "submitit_local" else 1)
    return None
