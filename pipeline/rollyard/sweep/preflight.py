"""Trying the user's own code for a moment, before anything slow is started."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from rollyard.environment.batch import EnvBatch, close_env
from rollyard.environment.check import Stopwatch, quick_check
from rollyard.environment.constructors import Factory
from rollyard.environment.sharing import steps_alike_anywhere, worthwhile_processes
from rollyard.environment.source import EnvSource
from rollyard.environment.vector_batch import VectorBatch
from rollyard.errors import InputError, RunError
from rollyard.experiment.changes import (
    UNSET,
    changed,
    scheduled_settings,
    searched,
    with_minibatch_cut,
    with_values,
)
from rollyard.experiment.schema import COMPILED_ENGINE_LIMIT, Experiment
from rollyard.experiment.search import search_of
from rollyard.experiment.secrets import scrub, secrets_in
from rollyard.offline import RAY_OFFLINE
from rollyard.policy.baseline import Baseline
from rollyard.policy.episodes import play
from rollyard.policy.policy import Policy
from rollyard.policy.score import require_same_spaces
from rollyard.sweep.pairing import require_fit
from rollyard.variables import variables_set

_BASELINE_STEPS = 3


class Checked(NamedTuple):
    experiment: Experiment  # as it can run
    notices: dict[str, str]  # by subject
    step_seconds: float  # of one copy; 0 for a vector env


def checked(
    experiment: Experiment,
    factory: Factory | EnvSpec | None,
    kind: str,
    initial: Policy | None = None,
) -> Checked:
    """`preflight`, and for a search its keys and its other algorithms too."""
    source = EnvSource.of(experiment, factory)
    if kind == "tune":
        check_searched_arguments(experiment, source)
        for name in search_of(experiment)[0].per_algorithm:
            preflight(searched(experiment, {"algorithm": name}, "search"), source, initial)
    return preflight(experiment, source, initial)


def preflight(experiment: Experiment, source: EnvSource, initial: Policy | None = None) -> Checked:
    runners = max(1, experiment.resources.env_runners)
    share = experiment.params.num_envs // runners
    with users_code(experiment), contextlib.closing(_timed_batch(source, share)) as envs:
        notices = quick_check(envs)
        notices |= require_fit(experiment, envs)
        _check_network(experiment, envs)
        if initial is not None:
            try:
                require_same_spaces(initial, envs, source)
            except InputError as error:
                raise InputError(f"init_from: {error}") from None
        _check_other_configs(experiment, source, envs)
        if (baseline := experiment.evaluation.baseline) is not None:
            try:
                play(envs, Baseline(baseline, envs), [0], _BASELINE_STEPS)
            except RunError as error:
                raise InputError(f"evaluation.baseline: with its actions: {error}") from None
    if isinstance(envs, VectorBatch) and envs.size != share:
        total = envs.size * runners
        notices["vector size"] = (
            f"The vector env has {envs.size} copies of its own choosing, so params.num_envs is "
            f"{total}. To set the number here, give its constructor an argument named num_envs."
        )
        params = experiment.params.model_copy(update={"num_envs": total})
        experiment = with_minibatch_cut(experiment.model_copy(update={"params": params}))
    return Checked(experiment, notices, envs.env.quickest_step if envs.kind == "python" else 0)


def _timed_batch(source: EnvSource, size: int) -> EnvBatch:
    env = source.make(size=size)
    return source.batch_of(env if isinstance(env, VectorEnv) else Stopwatch(env))


def env_processes(found: Checked, factory: Factory | EnvSpec | None, cores: int) -> int:
    """For a run that has `cores` to itself and does not say."""
    experiment, _, seconds = found
    count = min(cores, worthwhile_processes(seconds, experiment.params.num_envs, experiment.steps))
    if count == 1 or experiment.family in ("offline", "planning"):
        return 1
    source = EnvSource.of(experiment, factory)
    with users_code(experiment):
        return count if not source.has_twin and steps_alike_anywhere(source, seconds) else 1


def check_searched_arguments(experiment: Experiment, source: EnvSource) -> None:
    """A misspelt name would fail every trial. A value that the env refuses fails only its own."""
    for dimension in search_of(experiment)[1].axes.values():
        section, _, key = dimension.key.partition(".")
        if section != "env_config" or dimension.start is not UNSET:
            continue
        config = with_values(source.config, {key: dimension.value_at(0.5)})
        try:
            with users_code(experiment):
                close_env(replace(source, config=config).make())
        except InputError as error:
            if re.search("takes no such argument|unexpected keyword argument", str(error)):
                raise InputError(f"search.space: {error}") from None


@contextlib.contextmanager
def users_code(experiment: Experiment) -> Iterator[None]:
    """With the experiment's variables set, and its secrets kept out of errors."""
    try:
        with variables_set(experiment.runtime_env.env_vars):
            yield
    except InputError as error:
        raise InputError(scrub(str(error), secrets_in(experiment.model_dump()))) from None


def _check_other_configs(experiment: Experiment, source: EnvSource, envs: EnvBatch) -> None:
    """Those that evaluation and the schedule make the env with."""
    others = {"evaluation.env_config": source.for_evaluation(experiment)}
    for step in experiment.schedule:
        later = changed(experiment, scheduled_settings(experiment, step), "schedule")
        others[f"schedule.{step}"] = replace(source, config=later.env_config)
    for key, other in others.items():
        if other.config != source.config:
            try:
                with contextlib.closing(other.plain_batch(1)) as made:
                    require_same_spaces(envs, made, other)
            except InputError as error:
                raise InputError(f"{key}: {error}") from None


def _check_network(experiment: Experiment, envs: EnvBatch) -> None:
    policy = experiment.policy
    if envs.encoder.images and experiment.needs_compiled_engine:
        raise InputError(f"params.engine: {COMPILED_ENGINE_LIMIT}")
    if policy.convolutions is not None and (policy.custom or not envs.encoder.images):
        raise InputError(
            "policy.convolutions: these are for uint8 images of at least 16 x 16, without a "
            "policy.custom. Nothing here would use them, so leave them out."
        )
    if policy.custom or policy.convolutions:  # the others cannot fail, and torch is slow to import
        with variables_set(RAY_OFFLINE):  # an RLModule imports Ray
            from rollyard.policy.from_ppo import export_actor
            from rollyard.ppo.networks.building import build_network

            network = build_network(envs.encoder.space, envs.decoder.space, policy, experiment.seed)
            export_actor(network, 0, masked=False)
