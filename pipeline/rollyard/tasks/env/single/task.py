"""The task of one agent in an env."""

import contextlib
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from rollyard.config.changes import changed, scheduled_settings
from rollyard.config.registry import ALGORITHMS, algorithms_with_param
from rollyard.config.schema import Experiment
from rollyard.config.secrets import redact
from rollyard.core.policy import Policy
from rollyard.core.records import Checked, Evaluation, Plan, Progress
from rollyard.core.scores import Score
from rollyard.environment.batch.tracing import DEFAULT_MAX_STEPS
from rollyard.environment.checks.copies import find_copies
from rollyard.environment.checks.survey import Survey, survey
from rollyard.environment.loading.separate_process import call_in_new_process
from rollyard.environment.recipe import users_code
from rollyard.environment.source import EnvSource
from rollyard.policy.options import Options, OptionsPolicy
from rollyard.policy.policy import SingleAgentPolicy, require_single_agent
from rollyard.policy.rules import Rule
from rollyard.seeds import Episodes, episode_seeds, global_generators_seeded
from rollyard.storage.journal import Event, Frontier, series
from rollyard.storage.trials import value_text
from rollyard.tasks.env.measures import Measured, is_clear, is_clearly_better
from rollyard.tasks.env.score import as_evaluation, as_periodic_evaluation, judged_with_caution
from rollyard.tasks.env.scoring_envs import MAX_COMPILED_ENVS, MAX_PARALLEL_ENVS
from rollyard.tasks.env.single import preflight
from rollyard.tasks.env.single.episodes import acting_as_deployed, play
from rollyard.tasks.env.single.options import load_options
from rollyard.tasks.env.single.score import (
    ScoreSettings,
    player_of,
    require_same_spaces,
    score,
    scoring_envs,
)
from rollyard.tasks.env.single.scoring_envs import AgentEnvs
from rollyard.tasks.env.single.spec import EnvAlgorithmSpec
from rollyard.tasks.env.single.steps import play_with_steps
from rollyard.tasks.env.task import EnvTask
from rollyard.tasks.env.video import MAX_FRAMES, frames_into, making_a_rendering_env

if TYPE_CHECKING:
    import pandas as pd

    from rollyard.tasks.env.recording import Recording

# If sampling beats greedy but not significantly, compare again on this many times the episodes.
_MORE_EPISODES = 5
_LONG_EPISODE = 5_000


class SingleAgentTask(EnvTask[EnvSource]):
    _source_class = EnvSource

    def __init__(self, experiment: Experiment, factory: Any = None) -> None:
        super().__init__(experiment, factory)
        # Who trains on a learned reward has no true one, so the env's may choose nothing.
        self._keeps_latest = _has_learned_reward(experiment) and experiment.objective.is_the_return
        self._may_choose_sampling &= not self._keeps_latest
        self._scoring: AgentEnvs | None = None
        self._options: Options | None = None

    def close(self) -> None:
        if self._scoring is not None:
            self._scoring.close()

    def score_stored(self, policy: Policy | Rule, video: Path | None = None) -> Score:
        if isinstance(policy, Policy):
            require_single_agent(policy, "An env")
        return super().score_stored(policy, video)

    def quick_score(self, policy: Policy) -> Evaluation:
        """The policy alone, on the env's fastest version."""
        assert isinstance(policy, SingleAgentPolicy)
        experiment, episodes = self.experiment, self._settings.episodes
        size = min(episodes, MAX_COMPILED_ENVS)
        scoring = AgentEnvs.to_choose(self._scored_source(), size, experiment, Episodes.REPORT)
        with contextlib.closing(scoring):
            player = partial(acting_as_deployed, policy, seed=experiment.seed)
            played = scoring.measure(player, scoring.seeds(episodes), experiment.objective)
        return as_evaluation(policy, played, "search")

    def record(
        self, policy: Policy, episodes: int, folder: Path, sample: bool | None
    ) -> "Recording":
        from rollyard.tasks.env.single.recording import record_episodes  # imports pyarrow

        policy = require_single_agent(policy, "record")
        sample = policy.sampled if sample is None else sample
        with self._outside_a_run() as (_, source):
            return record_episodes(policy, source, self.experiment, episodes, folder, sample)

    def notices(self, progress: Progress) -> dict[str, str]:
        each = progress.env_steps // self.experiment.num_envs
        is_late = each >= _LONG_EPISODE or progress.env_steps >= self.experiment.steps
        if not is_late or progress.metrics["train/episodes"] or self._time_limit is not None:
            return {}
        return {
            "endless": f"No episode has finished in {each:,} steps of each env. If the env can go "
            "on for ever, set max_episode_steps. Evaluation cuts an endless episode at "
            f"{self._settings.max_steps or DEFAULT_MAX_STEPS:,} steps."
        }

    def warnings(self, events: list[Event]) -> list[str]:
        experiment, warnings = self.experiment, []
        last_step = min(Frontier(events).env_steps, experiment.steps) - 1
        last = changed(experiment, scheduled_settings(experiment, last_step), "schedule").env_config
        if last not in (experiment.env_config, experiment.scored_env_config):
            scored = value_text(redact(experiment.scored_env_config))
            trained = value_text(redact(last))
            warnings.append(
                f"The policy is chosen and scored on env_config {scored:.300}, but the schedule "
                f"ended training on {trained:.300}. To score it there, set evaluation.env_config "
                "to that."
            )
        if (reward := _only_reward(events)) is not None and not _has_learned_reward(experiment):
            warnings.append(
                f"Every reward in training was {reward:g}, so there was nothing to learn from. If "
                f"the goal is hard to find, explore more: {_ways_to_explore(experiment)}."
            )
        return warnings + super().warnings(events)

    def _check(self, plan: Plan) -> Checked:
        return preflight.check(self.experiment, self.factory, plan)

    def _survey(self) -> Survey:
        if EnvSource.of(self.experiment).is_standard:
            return _survey(self.experiment)
        return call_in_new_process(str(self.experiment.env), _survey, self.experiment)

    def _with_findings(self) -> tuple[Self, EnvSource]:
        return self, find_copies(self._scored_source()).source

    def _open_envs(self) -> str:
        self._source = EnvSource.of(self.experiment).beside_training(self.experiment)
        with self._opened() as scoring:
            self._time_limit = scoring.envs.time_limit
            return scoring.envs.kind

    def _play_periodic(
        self, policy: SingleAgentPolicy, training_return: float | None
    ) -> Evaluation:
        """Also tries sampled actions if training, which samples, clearly beat the greedy policy."""
        with self._opened() as scoring:
            if self.experiment.options and not isinstance(policy, OptionsPolicy):
                policy = self._with_options(policy, scoring)
            require_same_spaces(policy, scoring.envs, self._source)
            played = self._play(policy, scoring)
            cost = int(played.lengths.sum())
            may_sample = self._may_choose_sampling and training_return is not None
            if may_sample and is_clear(training_return - played.returns):
                sampling = policy.with_sampling(True)
                with_sampling = self._play(sampling, scoring)
                if is_clearly_better(with_sampling, played):
                    policy, played = sampling, with_sampling
            margin = math.inf if self._keeps_latest else 0.0
            evaluation = as_periodic_evaluation(policy, played, cost, margin, {})
            play_more = partial(self._play, policy, scoring)
            return judged_with_caution(evaluation, played, self.experiment, play_more)

    def _is_better_sampled(self, best: Evaluation, training_return: float | None) -> bool:
        policy, experiment = best.policy, self.experiment
        assert isinstance(policy, SingleAgentPolicy)
        trained_elsewhere = experiment.env_config != self._source.config or experiment.schedule
        is_ruled_out = training_return is not None and training_return <= best.return_mean
        is_ruled_out &= experiment.objective.is_the_return
        if is_ruled_out and not (policy.sampled or trained_elsewhere or experiment.curriculum):
            return False
        with self._opened() as scoring:
            for times in (1, _MORE_EPISODES):
                episodes = times * self._settings.periodic_episodes
                sampled = self._play(policy.with_sampling(True), scoring, episodes)
                greedy = self._play(policy.with_sampling(False), scoring, episodes)
                is_better = is_clearly_better(sampled, greedy)
                if is_better or sampled.values.mean() <= greedy.values.mean():
                    break
        return is_better

    def _score_on(
        self, player: SingleAgentPolicy | Rule, source: EnvSource, is_in_a_run: bool
    ) -> Score:
        meta = self.experiment.meta
        settings = self._score_settings(self._settings.episodes)._replace(
            baseline=self._settings.baseline,
            objective=self.experiment.objective,
            with_all_info=not is_in_a_run,
            task_episodes=meta.episodes if meta else 0,
        )
        return score(player, source, settings)

    def _score_settings(self, episodes: int) -> ScoreSettings:
        experiment = self.experiment
        return ScoreSettings(
            episodes, experiment.seed, self._settings.max_steps, experiment.num_envs
        )

    def _steps_of(self, player: SingleAgentPolicy | Rule, episodes: int) -> "pd.DataFrame":
        import pandas as pd

        if isinstance(player, Policy):
            require_single_agent(player, "trajectories")
        settings = self._score_settings(episodes)
        with (
            self._outside_a_run() as (_, source),
            contextlib.closing(scoring_envs(player, source, settings)) as scoring,
        ):
            acting = player_of(player, scoring, source, settings.seed)
            seeds = scoring.seeds(max(episodes, self._settings.episodes))[:episodes]
            bound = scoring.step_bound_for(acting, seeds)
            with scoring.for_a_player() as envs:
                played = play_with_steps(envs, acting(envs), seeds, bound, None, True)
                tables = [
                    pd.DataFrame(
                        {"episode": number, "seed": episode.seed}
                        | episode.steps
                        | episode.reset_info
                    )
                    for number, episode in enumerate(played)
                ]
        return pd.concat(tables, ignore_index=True)

    def _record_video(self, policy: SingleAgentPolicy, source: EnvSource, file: Path) -> None:
        seed = self.experiment.seed
        with making_a_rendering_env(file):
            env = source.with_settings(render_mode="rgb_array").make()
        with (
            contextlib.closing(source.batch_of(env)) as envs,
            frames_into(file, env) as record_frame,
            global_generators_seeded(seed, Episodes.REPORT),
        ):
            seeds = episode_seeds(seed, Episodes.REPORT, range(1))
            play(envs, acting_as_deployed(policy, envs, seed), seeds, MAX_FRAMES, record_frame)

    def _with_options(self, chooser: SingleAgentPolicy, scoring: AgentEnvs) -> OptionsPolicy:
        """The trainer knows only the chooser."""
        experiment, seeds = self.experiment, scoring.seeds(self._settings.periodic_episodes)
        with scoring.for_a_player() as envs:
            envs.reset(seeds[: envs.size])
        if self._options is None:
            self._options = load_options(experiment.options, envs.encoder.space, envs.decoder.space)
        masked = envs.mask_source is not None  # which may show only in a reset's `info`
        return OptionsPolicy(
            envs.decoder.space, chooser, self._options, experiment.option_steps, masked
        )

    @contextlib.contextmanager
    def _opened(self) -> Iterator[AgentEnvs]:
        """The envs stay open for the next time, unless training needs their place."""
        if self._scoring is None:
            size = min(self._settings.periodic_episodes, MAX_PARALLEL_ENVS)
            self._scoring = AgentEnvs.to_choose(
                self._source, size, self.experiment, Episodes.SELECTION
            )
        yield self._scoring
        if self._source.copies == "one_at_a_time":
            self.close()

    def _play(self, policy: SingleAgentPolicy, scoring: AgentEnvs, episodes: int = 0) -> Measured:
        seeds = scoring.seeds(episodes or self._settings.periodic_episodes)
        player = partial(acting_as_deployed, policy, seed=seeds[0])
        return scoring.measure(player, seeds, self.experiment.objective)


def _has_learned_reward(experiment: Experiment) -> bool:
    spec = experiment.spec
    is_imitation = isinstance(spec, EnvAlgorithmSpec) and spec.learns_its_reward
    return is_imitation or experiment.reward_from is not None


def _ways_to_explore(experiment: Experiment) -> str:
    params = dict(experiment.params)
    ways = "params.exploration (rnd, count or icm)"
    if params.get("exploration", "none") != "none":
        ways = f"more steps, a higher params.exploration_coef or another {ways}"
    if params.get("action_noise") != "pink" or params.get("pink_steps"):
        ways += " or, for continuous actions, params.action_noise=pink"
    if "exploration" not in params:
        specs = map(ALGORITHMS.get, algorithms_with_param("exploration", experiment.spec.task))
        for_one_agent = [spec for spec in specs if isinstance(spec, EnvAlgorithmSpec)]
        fitting = [spec.name for spec in for_one_agent if not spec.needs_dataset]
        ways += f". These have them: {', '.join(fitting)}"
    return ways


def _only_reward(events: list[Event]) -> float | None:
    """The one reward that training saw, unless it led to different returns, as in CartPole."""

    def seen(name: str) -> set[float]:
        return {value for end in ("min", "max") for _, value in series(events, f"{name}_{end}")}

    rewards = seen("train/reward")
    return rewards.pop() if len(rewards) == 1 and len(seen("train/return")) <= 1 else None


def _survey(experiment: Experiment) -> Survey:
    with users_code(experiment):
        return survey(EnvSource.of(experiment))
