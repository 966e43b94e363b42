"""Running trials through Ray Tune, on the Ray that the driver has started or joined."""

import contextlib
import gc
import math
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.exceptions import RayError, RayTaskError
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter

from rollyard.cluster.driver_disk import driver_disk
from rollyard.cluster.resources import bundles
from rollyard.config.changes import changed, trial_at
from rollyard.config.loading import from_yaml, to_yaml
from rollyard.config.schema import Experiment
from rollyard.config.search import search_of
from rollyard.config.secrets import known_secrets, scrub
from rollyard.core.errors import ProcessLostError, RollyardError
from rollyard.core.policy import Policy
from rollyard.core.records import TrialReport, TrialRole
from rollyard.core.scratch import Scratch
from rollyard.launch import tune_adapters
from rollyard.policy.loading import read_policy
from rollyard.search.ledger import Ledger
from rollyard.search.population import Population
from rollyard.search.searchers import Points
from rollyard.search.stopping import Pruning
from rollyard.storage import journal
from rollyard.storage.checkpoints import Checkpoints
from rollyard.storage.run_folder import RunFolder
from rollyard.training.recorder import Recorder, failure_report
from rollyard.training.trial import Trial

# An autoscaler adds nodes only for pending trials, so ask for at least this many nodes and trials.
_LEAST_NODES, _LEAST_TRIALS = 4, 16
_VIDEO_SECONDS = 180
# MLflow shows a page of up to 50 MiB, and the report holds the video as text.
_LARGEST_VIDEO = 20 * 2**20


@dataclass
class TuneExecutor:
    """The `Executor` of a sweep, which also runs a single trial that needs Ray."""

    run: RunFolder
    experiment: Experiment
    room: int  # trials that fit at once
    room_on_a_new_node: int  # 0 where no autoscaler can add one
    interrupted: threading.Event

    @property
    def actors(self) -> int:
        return min(self.room, self._at_once())

    def train(self, recorder: Recorder) -> None:
        """The experiment as it is, recorded in the run's own folder."""
        processes = self.run.manifest()["env_processes"]
        experiment = changed(self.experiment, {"resources.env_processes": processes}, "this run")
        scheduler = tune_adapters.SingleRun(recorder)
        self._fit({"experiment": to_yaml(experiment)}, tune.TuneConfig(scheduler=scheduler))
        if scheduler.cause_of_death is not None:
            recorder.fail(scheduler.cause_of_death)

    def run_experiments(
        self, ledger: Ledger, experiments: Mapping[str, Experiment], role: TrialRole
    ) -> None:
        configs = [
            {"name": name, "experiment": to_yaml(each)} for name, each in experiments.items()
        ]
        self._run_stage(
            ledger,
            {"name": "", "experiment": "", "role": role},
            search_alg=BasicVariantGenerator(configs, max_concurrent=self._at_once()),
            scheduler=tune_adapters.ReusingScheduler(self.actors),
            num_samples=len(configs),
        )

    def run_search(
        self, ledger: Ledger, points: Points, role: TrialRole, pruning: Pruning | None
    ) -> None:
        at_once = self._at_once(points.most_worth_starting)
        self._run_stage(
            ledger,
            {"experiment": to_yaml(self.experiment), "role": role},
            search_alg=ConcurrencyLimiter(tune_adapters.PointSearcher(points), at_once),
            scheduler=tune_adapters.ReusingScheduler(self.actors, pruning),
            num_samples=-1,
        )

    def run_population(
        self, ledger: Ledger, points: Points, role: TrialRole, population: Population
    ) -> None:
        size = len(points.waiting)
        self._run_stage(
            ledger,
            {"experiment": to_yaml(self.experiment), "role": role},
            tune_adapters.DeadlineStopper(population.deadline),
            search_alg=ConcurrencyLimiter(tune_adapters.PointSearcher(points), size),
            scheduler=tune_adapters.RoundScheduler(population, size),
            num_samples=-1,
        )

    def record_video(self) -> bytes | str:
        """The video is recorded in a worker, since a renderer may crash or hang."""
        record = ray.remote(num_cpus=1, max_retries=0)(video_for_report)
        task = record.remote(self.run.policy_dir, self.experiment)
        try:
            video: bytes | str = ray.get(task, timeout=_VIDEO_SECONDS)
        except RayError:
            ray.cancel(task, force=True)
            video = "The video was skipped: the env crashed or took too long while rendering."
        return video

    def _at_once(self, most_worth_starting: float = math.inf) -> int:
        """How many trials Tune is handed at a time, which may be more than can run."""
        if self.experiment.resources.env_copies == "one_at_a_time":
            return 1
        if parallel := (self.experiment.search or {}).get("parallel"):
            return int(parallel)
        if not (per_node := self.room_on_a_new_node):
            return self.room + 1  # so that a freed actor always has a trial waiting for it
        # In whole nodes, or one would be rented for a single trial.
        nodes = max(_LEAST_NODES, math.ceil(_LEAST_TRIALS / per_node))
        wanted = int(min(nodes * per_node, most_worth_starting))
        return max(self.room, wanted - wanted % per_node)

    def _run_stage(
        self, ledger: Ledger, config: dict[str, Any], stop: tune.Stopper | None = None, **how: Any
    ) -> None:
        """`how` are arguments of `TuneConfig`."""
        callback = tune_adapters.LedgerCallback(ledger, self.experiment)
        try:
            tune_config = tune.TuneConfig(reuse_actors=True, **how)
            self._fit(config, tune_config, callbacks=[callback], stop=stop)
        finally:
            ledger.close()

    def _fit(self, config: dict[str, Any], tune_config: tune.TuneConfig, **settings: Any) -> None:
        resources, attempt = self.experiment.resources, journal.attempts_in(self.run.events())
        tune_config.trial_dirname_creator = lambda trial: trial.trial_id
        # Tune's own state is not kept: a sweep resumes from its journals and checkpoints.
        with Scratch() as scratch:
            tune.Tuner(
                tune.with_resources(TrialActor, tune.PlacementGroupFactory(bundles(resources))),
                param_space=config | {"folder": str(self.run.path), "attempt": attempt},
                tune_config=tune_config,
                run_config=tune.RunConfig(
                    "stage",
                    str(scratch),
                    failure_config=tune.FailureConfig(max_failures=resources.restarts),
                    checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                    verbose=0,
                    **settings,
                ),
            ).fit()
        if self.interrupted.is_set():  # Tune takes Ctrl-C as a request to return
            raise KeyboardInterrupt


class TrialActor(tune.Trainable):
    """A `Trial` as a Tune trainable. One actor serves many trials, one after the other.

    The config has the "experiment" as YAML, because in a mapping Tune would act on any `eval` or
    `grid_search` key of the user's. A failure becomes a last report with an error. Raising would
    end the actor and retry the trial, which is right only when a process was lost.
    """

    def __init__(self, config: dict[str, Any], storage: Any = None) -> None:
        self._first_storage = storage
        gc.disable()  # the first trial imports torch and RLlib, which collections only slow down
        try:
            super().__init__(config, storage)
        finally:
            gc.enable()

    def setup(self, config: dict[str, Any]) -> None:
        self._experiment = experiment = from_yaml(config["experiment"], "the trial's config")
        self.trial: Trial | None = None
        self._failure: TrialReport | None = None
        with self._failure_kept():
            name, point, disk = config.get("name"), config.get("point"), driver_disk()
            if point is not None:
                experiment, _ = trial_at(experiment, search_of(experiment)[1].settings_at(point))
            run = RunFolder(Path(config["folder"]))
            store = Checkpoints((run.trial(name) if name else run).checkpoints.folder, disk)
            role, attempt = config.get("role", TrialRole()), config.get("attempt", 1)
            place = self._first_storage, ray.util.get_node_ip_address()
            self.trial = Trial(experiment, store, role, name, point, attempt, *place)
            if experiment.init_from is not None and not self.trial.is_restored:
                self.trial.start_from(_fetch_policy(run.initial_policy_dir))

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        if self._experiment.resources.gpus:
            from rollyard.nn.devices import release_gpu  # the driver needs no torch

            self.trial = None
            gc.collect()
            release_gpu()  # if it raises, Tune ends this actor and starts the trial in a new one
        self.setup(new_config)
        return True

    def step(self) -> dict[str, TrialReport]:
        if self.trial is not None and self._failure is None:
            with self._failure_kept():
                return {tune_adapters.REPORT: self.trial.advance()}
        assert self._failure is not None
        self.cleanup()
        return {tune_adapters.REPORT: self._failure}

    def cleanup(self) -> None:
        if self.trial is not None:
            with self._failure_kept():
                self.trial.close()

    @contextlib.contextmanager
    def _failure_kept(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            is_lost_actor = isinstance(error, RayError) and not isinstance(error, RayTaskError)
            if is_lost_actor or isinstance(error, ProcessLostError):
                raise
            self._failure = self._failure or failure_report(error, self._experiment, self.trial)


def video_for_report(policy_dir: Path, experiment: Experiment) -> bytes | str:
    with Scratch() as scratch:
        file = Path(scratch, "episode.mp4")
        try:
            experiment.task().record_video(_fetch_policy(policy_dir), file)
        except RollyardError as error:
            reason = scrub(str(error), known_secrets(experiment.model_dump())).splitlines()[0]
            return f"The video was skipped: {reason.removeprefix('video: ')}"
        if file.stat().st_size > _LARGEST_VIDEO:
            return "The video was skipped: it would make this page too large."
        return file.read_bytes()


def _fetch_policy(folder: Path) -> Policy:
    with Scratch() as scratch:
        driver_disk().fetch_folder(folder, scratch)
        return read_policy(scratch)
