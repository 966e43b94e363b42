"""The task of playing an env, whether that has one agent or several."""

import abc
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from rollyard.config.changes import changed
from rollyard.config.grid import axes_of
from rollyard.config.layers import overlay
from rollyard.config.schema import Experiment
from rollyard.config.secrets import known_secrets, scrub
from rollyard.core.errors import ProcessLostError, RollyardError
from rollyard.core.interfaces import Task
from rollyard.core.policy import Policy
from rollyard.core.records import Checked, Evaluation, Plan
from rollyard.core.scores import Score, cells_among, details_of
from rollyard.environment.checks.survey import Survey
from rollyard.environment.loading.worker_indices import take_worker_indices
from rollyard.environment.recipe import EnvRecipe, users_code
from rollyard.environment.report import never_counted
from rollyard.environment.source import SeveralAgentsError
from rollyard.policy.rules import Rule
from rollyard.storage.journal import Event, series

if TYPE_CHECKING:
    import pandas as pd

    from rollyard.tasks.env.recording import Recording

# Unless `evaluation.every` is set, evaluating may take this many env steps for each training step.
# The larger share is for a compiled env, and for a run that steers by what evaluations cost.
_BUDGET, _LARGER_BUDGET = 0.1, 0.5
_FREE_STEPS = 10_000

Source = TypeVar("Source", bound=EnvRecipe)
Result = TypeVar("Result")


class EnvTask(Task, Generic[Source]):
    """Every periodic evaluation plays the same seeds, to reduce the variance between them."""

    _source_class: type[Source]
    _env_kind: str  # from `open` on

    def __init__(self, experiment: Experiment, factory: Any = None) -> None:
        super().__init__(experiment, factory)
        self._settings = experiment.evaluation
        self._may_choose_sampling = self._settings.actions == "auto" and experiment.spec.can_sample

    def check(self, plan: Plan) -> Checked:
        return self._for_its_agents(lambda task: task._check(plan))

    def survey(self) -> Survey:
        return self._for_its_agents(lambda task: task._survey())

    def open(self) -> dict[str, str]:
        take_worker_indices(self.experiment)
        self._env_kind = self._open_envs()
        return {"env_kind": self._env_kind}

    def data_files(self) -> list[Path]:
        if self.experiment.dataset is None:
            return []
        from rollyard.data.reading import files_of  # pyarrow is slow to import

        return list(files_of(str(self.experiment.dataset))[0])

    def evaluation_budget(self, env_steps: int) -> float:
        is_larger = self._env_kind == "compiled" or self.experiment.taught_bounds
        share = _LARGER_BUDGET if is_larger else _BUDGET
        return max(_FREE_STEPS, share * env_steps)

    def evaluate(self, policy: Policy, training_return: float | None = None) -> Evaluation:
        if self._settings.actions != "auto":
            policy = policy.with_sampling(self._settings.actions == "sampled")
        return self._play_periodic(policy, training_return)

    def final_policy(self, best: Evaluation, training_return: float | None) -> Policy:
        """The policy samples its actions only if that is clearly better than being greedy."""
        if not self._may_choose_sampling:
            return best.policy
        return best.policy.with_sampling(self._is_better_sampled(best, training_return))

    def score(self, policy: Policy) -> Score:
        return self._score_with_scenarios(policy, self._scored_source(), is_in_a_run=True)

    def score_stored(self, policy: Policy | Rule, video: Path | None = None) -> Score:
        with self._outside_a_run() as (task, source):
            if video is not None:
                task._record_video(policy, source, video)
            return task._score_with_scenarios(policy, source, is_in_a_run=False)

    def score_rule(self, rule: Rule) -> Score:
        """`score_stored`, with the rule in the policy's place. A rule is not its own baseline."""
        task: EnvTask[Any] = self
        if rule.given == self._settings.baseline:
            task = self._changed({"evaluation.baseline": None}, "the rule")
        return task._for_its_agents(lambda task: task.score_stored(rule))

    def steps_of(self, player: Policy | Rule, episodes: int) -> "pd.DataFrame":
        """A row for each step of the first episodes of the score."""
        if isinstance(player, Policy):
            return self._steps_of(player, episodes)
        return self._for_its_agents(lambda task: task._steps_of(player, episodes))

    def record_video(self, policy: Policy, file: Path) -> None:
        self._record_video(policy, self._scored_source(), file)

    def warnings(self, events: list[Event]) -> list[str]:
        keys = self.experiment.info_metrics
        return [never_counted(key) for key in keys if not series(events, f"info/{key}/mean")]

    def _score_with_scenarios(
        self, player: Policy | Rule, source: Source, is_in_a_run: bool
    ) -> Score:
        """The score on `source` and in each scenario, all on the same seeds."""
        main, scenarios, failed = self._score_on(player, source, is_in_a_run), {}, {}
        for name, changes in self._settings.all_scenarios.items():
            scenario = replace(source, config=overlay(source.config, changes))
            try:
                scenarios[name] = self._score_on(player, scenario, is_in_a_run)
            except ProcessLostError:
                raise
            except RollyardError as error:  # a failed run would rank last, and so change a choice
                secrets = known_secrets(self.experiment.model_dump())
                failed[name] = scrub(str(error), secrets)[-1000:]
        grid = axes_of(self._settings.grid)
        for name in cells_among(scenarios, grid):  # the report plots no episode of a cell
            details_of(scenarios[name]).pop("examples", None)
        return replace(main, scenarios=scenarios, failed_scenarios=failed, grid=grid)

    def _for_its_agents(self, call: Callable[["EnvTask[Any]"], Result]) -> Result:
        """Only making the env shows that it has several agents, unless the experiment says so."""
        with contextlib.suppress(SeveralAgentsError):
            return call(self)
        return call(self._changed({"agents": {}}, "the env"))

    def _changed(self, settings: dict[str, Any], origin: str) -> "EnvTask[Any]":
        task = changed(self.experiment, settings, origin).task(self.factory)
        assert isinstance(task, EnvTask)
        return task

    def _scored_source(self) -> Source:
        return self._source_class.of(self.experiment, self.factory).for_evaluation(self.experiment)

    @contextlib.contextmanager
    def _outside_a_run(self) -> Iterator[tuple[Self, Source]]:
        with users_code(self.experiment):
            yield self._with_findings()

    @abc.abstractmethod
    def record(
        self, policy: Policy, episodes: int, folder: Path, sample: bool | None
    ) -> "Recording":
        """Write episodes that no score uses into `folder`, as Parquet."""

    @abc.abstractmethod
    def _check(self, plan: Plan) -> Checked: ...

    @abc.abstractmethod
    def _survey(self) -> Survey: ...

    @abc.abstractmethod
    def _with_findings(self) -> tuple[Self, Source]:
        """This task and its scored env, with what the check of a run would have found out."""

    @abc.abstractmethod
    def _open_envs(self) -> str:
        """Open the envs of the periodic evaluation, and return their kind."""

    @abc.abstractmethod
    def _play_periodic(self, policy: Any, training_return: float | None) -> Evaluation: ...

    @abc.abstractmethod
    def _is_better_sampled(self, best: Evaluation, training_return: float | None) -> bool: ...

    @abc.abstractmethod
    def _score_on(self, player: Any, source: Source, is_in_a_run: bool) -> Score:
        """The player beside random actions and any baseline, on the env as its author wrote it."""

    @abc.abstractmethod
    def _steps_of(self, player: Any, episodes: int) -> "pd.DataFrame": ...

    @abc.abstractmethod
    def _record_video(self, policy: Any, source: Source, file: Path) -> None:
        """Record the first of the episodes that `score` plays."""
