"""The task of one agent in an env: when a policy is evaluated, how it acts, and its score."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
from rollyard.environment.loading.worker_indices import take_worker_indices
from rollyard.environment.recipe import users_code
from rollyard.environment.report import never_counted
from rollyard.environment.source import EnvSource, SeveralAgentsError
from rollyard.policy.options import Options, OptionsPolicy
from rollyard.policy.policy import SingleAgentPolicy, require_single_agent
from rollyard.policy.rules import Rule
from rollyard.seeds import Episodes, episode_seeds, global_generators_seeded
from rollyard.storage.journal import Event, Frontier, series
from rollyard.storage.trials import value_text
from rollyard.tasks.env_task import EnvTask
from rollyard.tasks.single_agent import preflight
from rollyard.tasks.single_agent.episodes import acting_as_deployed, play
from rollyard.tasks.single_agent.measures import Measured
from rollyard.tasks.single_agent.options import load_options
from rollyard.tasks.single_agent.score import (
    as_evaluation,
    is_clear,
    is_clearly_better,
    player_of,
    quick_score,
    require_same_spaces,
    score_as_set,
    scoring_envs,
)
from rollyard.tasks.single_agent.scoring_envs import MAX_PARALLEL_ENVS, AgentEnvs
from rollyard.tasks.single_agent.spec import EnvAlgorithmSpec
from rollyard.tasks.single_agent.steps import play_with_steps
from rollyard.tasks.video import MAX_FRAMES, frames_into, making_a_rendering_env

if TYPE_CHECKING:
    import pandas as pd

    from rollyard.tasks.recording import Recording

# If sampling beats greedy but not significantly, compare again on this many times the episodes.
_MORE_EPISODES = 5
_LONG_EPISODE = 5_000


class SingleAgentTask(EnvTask):
    """Every periodic evaluation plays the same seeds, to reduce the variance between them."""

    def __init__(self, experiment: Experiment, factory: Any = None) -> None:
        super().__init__(experiment, factory)
        self._settings = experiment.evaluation
        # Who trains on a learned reward has no true one, so the env's may choose nothing.
        self._keeps_latest = _has_learned_reward(experiment) and experiment.objective.is_the_return
        self._may_choose_sampling = (
            self._settings.actions == "auto" and experiment.spec.can_sample
        ) and not self._keeps_latest
        self._scoring: AgentEnvs | None = None
        self._options: Options | None = None

    def check(self, plan: Plan) -> Checked:
        try:
            return preflight.check(self.experiment, self.factory, plan)
        except SeveralAgentsError:
            return self.for_several_agents().check(plan)

    def survey(self) -> Survey | None:
        if EnvSource.of(self.experiment).is_standard:
            return _survey(self.experiment)
        try:
            return call_in_new_process(str(self.experiment.env), _survey, self.experiment)
        except SeveralAgentsError:
            return self.for_several_agents().survey()

    def for_several_agents(self) -> EnvTask:
        """Only making the env shows that it has several, unless the experiment says so."""
        task = changed(self.experiment, {"agents": {}}, "the env").task(self.factory)
        assert isinstance(task, EnvTask)
        return task

    def open(self) -> dict[str, str]:
        take_worker_indices(self.experiment)
        self._source = EnvSource.of(self.experiment).beside_training(self.experiment)
        with self._opened() as scoring:
            self._env_kind, self._time_limit = scoring.envs.kind, scoring.envs.time_limit
        return {"env_kind": self._env_kind}

    def evaluate(self, policy: Policy, training_return: float | None = None) -> Evaluation:
        """Also tries sampled actions if training, which samples, clearly beat the greedy policy."""
        assert isinstance(policy, SingleAgentPolicy)
        if self._settings.actions != "auto":
            policy = policy.with_sampling(self._settings.actions == "sampled")
        with self._opened() as scoring:
            if self.experiment.options and not isinstance(policy, OptionsPolicy):
                policy = self._with_options(policy, scoring)
            require_same_spaces(policy, scoring.envs, self._source)
            played = self._play(policy, scoring)
            cost = int(played.lengths.sum())
            is_promising = training_return is not None and is_clear(
                training_return - played.returns
            )
            if is_promising and self._may_choose_sampling:
                sampling = policy.with_sampling(True)
                with_sampling = self._play(sampling, scoring)
                if is_clearly_better(with_sampling, played):
                    policy, played = sampling, with_sampling
        metrics = {
            "eval/return_std": float(played.returns.std()),
            "eval/episode_length_mean": float(played.lengths.mean()),
        }
        found = as_evaluation(policy, played, "eval")
        margin = math.inf if self._keeps_latest else found.margin
        return replace(found, metrics=metrics | found.metrics, cost=cost, margin=margin)

    def final_policy(self, best: Evaluation, training_return: float | None) -> Policy:
        """It samples its actions only if that is clearly better than being greedy."""
        policy, experiment = best.policy, self.experiment
        assert isinstance(policy, SingleAgentPolicy)
        if not self._may_choose_sampling:
            return policy
        trained_elsewhere = experiment.env_config != self._source.config or experiment.schedule
        is_ruled_out = training_return is not None and training_return <= best.return_mean
        is_ruled_out &= experiment.objective.is_the_return
        if is_ruled_out and not (policy.sampled or trained_elsewhere or experiment.curriculum):
            return policy
        with self._opened() as scoring:
            for times in (1, _MORE_EPISODES):
                sampled = self._play(policy.with_sampling(True), scoring, times)
                greedy = self._play(policy.with_sampling(False), scoring, times)
                is_better = is_clearly_better(sampled, greedy)
                if is_better or sampled.values.mean() <= greedy.values.mean():
                    break
        return policy.with_sampling(is_better)

    def close(self) -> None:
        if self._scoring is not None:
            self._scoring.close()

    def score(self, policy: Policy) -> Score:
        assert isinstance(policy, SingleAgentPolicy)
        return score_as_set(policy, self._scored_source(), self.experiment)

    def quick_score(self, policy: Policy) -> Evaluation:
        assert isinstance(policy, SingleAgentPolicy)
        played = quick_score(policy, self._scored_source(), self.experiment)
        return as_evaluation(policy, played, "search")

    def score_stored(self, policy: Policy, video: Path | None = None) -> Score:
        policy = require_single_agent(policy, "An env")
        with self.outside_a_run() as source:
            if video is not None:
                record_video(policy, source, video, self.experiment.seed)
            return score_as_set(policy, source, self.experiment, with_all_info=True)

    def score_rule(self, rule: Rule) -> Score:
        experiment = self.experiment
        if rule.given == self._settings.baseline:  # a rule is not its own rival
            experiment = changed(experiment, {"evaluation.baseline": None}, "the rule")
        with contextlib.suppress(SeveralAgentsError), self.outside_a_run() as source:
            return score_as_set(rule, source, experiment, with_all_info=True)
        return self.for_several_agents().score_rule(rule)

    def record(
        self, policy: Policy, episodes: int, folder: Path, sample: bool | None
    ) -> "Recording":
        from rollyard.tasks.single_agent.recording import record_episodes  # imports pyarrow

        policy = require_single_agent(policy, "record")
        sample = policy.sampled if sample is None else sample
        with self.outside_a_run() as source:
            return record_episodes(policy, source, self.experiment, episodes, folder, sample)

    def steps_of(self, player: Policy | Rule, episodes: int) -> "pd.DataFrame":
        if isinstance(player, Policy):
            return self._steps_of(require_single_agent(player, "trajectories"), episodes)
        with contextlib.suppress(SeveralAgentsError):
            return self._steps_of(player, episodes)
        return self.for_several_agents().steps_of(player, episodes)

    def _steps_of(self, player: SingleAgentPolicy | Rule, episodes: int) -> "pd.DataFrame":
        import pandas as pd

        seed, max_steps = self.experiment.seed, self._settings.max_steps
        size = min(episodes, self.experiment.num_envs)
        with (
            self.outside_a_run() as source,
            contextlib.closing(scoring_envs(player, source, seed, size, max_steps)) as scoring,
        ):
            acting = player_of(player, scoring, source, seed)
            seeds = scoring.seeds(max(episodes, self._settings.episodes))[:episodes]
            bound = scoring.step_bound_for(acting, seeds)
            with scoring.for_a_player() as envs:
                played = play_with_steps(envs, acting(envs), seeds, bound, None, True)
                tables = [
                    pd.DataFrame({"episode": number, "seed": episode.seed} | episode.steps)
                    for number, episode in enumerate(played)
                ]
        return pd.concat(tables, ignore_index=True)

    def record_video(self, policy: Policy, file: Path) -> None:
        assert isinstance(policy, SingleAgentPolicy)
        record_video(policy, self._scored_source(), file, self.experiment.seed)

    @contextlib.contextmanager
    def outside_a_run(self) -> Iterator[EnvSource]:
        """The env to score on, once it is known which of its copies can be open together."""
        with users_code(self.experiment):
            yield find_copies(self._scored_source()).source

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
            scored, trained = (
                value_text(redact(experiment.scored_env_config)),
                value_text(redact(last)),
            )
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
        missing = [key for key in experiment.info_metrics if not series(events, f"info/{key}/mean")]
        return warnings + [never_counted(key) for key in missing]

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

    def _scored_source(self) -> EnvSource:
        return EnvSource.of(self.experiment, self.factory).for_evaluation(self.experiment)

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

    def _play(self, policy: SingleAgentPolicy, scoring: AgentEnvs, times: int = 1) -> Measured:
        seeds = scoring.seeds(times * self._settings.periodic_episodes)
        player = partial(acting_as_deployed, policy, seed=seeds[0])
        return scoring.measure(player, seeds, self.experiment.objective)


def record_video(policy: SingleAgentPolicy, source: EnvSource, file: Path, seed: int) -> None:
    """Record an episode on the first of the seeds that `score` plays with this seed."""
    with making_a_rendering_env(file):
        env = source.with_settings(render_mode="rgb_array").make()
    with (
        contextlib.closing(source.batch_of(env)) as envs,
        frames_into(file, env) as record_frame,
        global_generators_seeded(seed, Episodes.REPORT),
    ):
        seeds = episode_seeds(seed, Episodes.REPORT, range(1))
        play(envs, acting_as_deployed(policy, envs, seed), seeds, MAX_FRAMES, record_frame)


def _has_learned_reward(experiment: Experiment) -> bool:
    spec = experiment.spec
    is_imitation = isinstance(spec, EnvAlgorithmSpec) and spec.learns_its_reward
    return is_imitation or experiment.reward_from is not None


def _ways_to_explore(experiment: Experiment) -> str:
    params = dict(experiment.params)
    ways = "params.exploration (rnd, count or icm)"
    if params.get("exploration", "none") != "none":
        ways = f"more steps, a higher params.exploration_coef or another {ways}"
    if params.get("action_noise") != "pink":
        ways += " or, for continuous actions, params.action_noise=pink"
    if "exploration" not in params:
        specs = [
            ALGORITHMS[name] for name in algorithms_with_param("exploration", experiment.spec.task)
        ]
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
