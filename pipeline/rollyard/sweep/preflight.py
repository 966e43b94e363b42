"""Trying what training will do with the user's own code, before anything slow is started."""

import contextlib
import re
from dataclasses import dataclass, field, replace

from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from rollyard.environment.batch import EnvBatch, close_env
from rollyard.environment.check import Stopwatch, first_steps, quick_check
from rollyard.environment.constructors import Factory
from rollyard.environment.copies import find_copies
from rollyard.environment.normalizing_wrappers import (
    OBSERVATIONS,
    has_normalizer,
    without_normalizers,
)
from rollyard.environment.separate_process import CrashError, call_apart
from rollyard.environment.sharing import steps_alike_anywhere, worthwhile_processes
from rollyard.environment.source import EnvSource, users_code
from rollyard.environment.spaces import describe
from rollyard.environment.vector_batch import VectorBatch
from rollyard.errors import InputError, RunError
from rollyard.experiment.changes import (
    UNSET,
    changed,
    scheduled_settings,
    searched,
    setting_of,
    with_minibatch_cut,
    with_values,
)
from rollyard.experiment.places import cluster_address
from rollyard.experiment.schema import COMPILED_ENGINE_LIMIT, Experiment
from rollyard.experiment.search import search_of
from rollyard.offline import RAY_OFFLINE
from rollyard.policy.baseline import Baseline
from rollyard.policy.episodes import play
from rollyard.policy.score import MAX_PARALLEL_ENVS, Spaces, require_same_spaces, spaces_of
from rollyard.policy.video import can_record
from rollyard.sweep.memory import require_memory
from rollyard.sweep.pairing import require_fit
from rollyard.sweep.used_files import UsedFiles
from rollyard.tracking.provenance import Provenance
from rollyard.variables import variables_set

_BASELINE_STEPS = 3
_DOUBT = (
    "The env does not repeat itself from a seed, and {}. If that is state of an episode, the "
    "copies spoil each other: set resources.env_copies=one_per_process."
)
_COPIES_NOTICES = {
    "any": _DOUBT,
    "distinct_indices": _DOUBT,
    "one_per_process": "Each copy of the env gets a process of its own: in one process, {}.",
    "one_at_a_time": "One copy of the env is open at a time, since {}. Each evaluation closes the "
    "training copy, whose episode then restarts.",
}


@dataclass(frozen=True)
class Plan:
    """What is about to be run. `factory` stands in for an env that the experiment cannot name."""

    experiment: Experiment
    factory: Factory | EnvSpec | None = None
    kind: str = "train"
    # The spaces of a policy that it goes on from, and how to begin the error if they differ.
    starts_from: tuple[Spaces, str] | None = None
    opens_every_copy: bool = False  # which only `check` takes the time for


@dataclass
class Checked:
    experiment: Experiment  # as it can run
    notices: dict[str, str] = field(default_factory=dict)  # by subject
    step_seconds: float = 0  # of one copy; 0 for a vector env
    provenance: Provenance = field(default_factory=Provenance)
    sources: dict[str, bytes] = field(default_factory=dict)  # of `provenance.code`


def checked_apart(plan: Plan) -> Checked:
    """Any code of the user's is tried in a process of its own, as training will run it."""
    experiment = plan.experiment
    others = experiment.policy.custom, experiment.evaluation.baseline
    has_hooks = setting_of(experiment, "params.rllib") not in (UNSET, {})
    if EnvSource.of(experiment, plan.factory).is_standard and not (any(others) or has_hooks):
        return checked(plan)
    try:
        return call_apart(experiment.env, checked, plan, True)
    except CrashError:
        if experiment.resources.env_copies is not None:
            raise
    # Native code often crashes at its second copy. If one is enough to crash it, this does too.
    isolated = changed(experiment, {"resources.env_copies": "one_per_process"}, "env")
    found = call_apart(experiment.env, checked, replace(plan, experiment=isolated), True)
    reason = "trying several copies crashed that process"
    found.notices["copies"] = _COPIES_NOTICES["one_per_process"].format(reason)
    return found


def checked(plan: Plan, is_alone_in_process: bool = False) -> Checked:
    found, files = Checked(plan.experiment), UsedFiles(plan.experiment)
    if is_alone_in_process:
        files.watch()
    with users_code(plan.experiment):
        with contextlib.closing(_first_batch(plan, found)) as envs:
            found.notices |= quick_check(envs) | _unused_on(envs, plan.experiment)
            files.end_of_env()
            _check_learning(plan, found, envs)
            can_render = can_record(EnvSource.of(plan.experiment, plan.factory), envs.env)
        if envs.kind == "python":
            found.step_seconds = envs.env.quickest_step
        _take_size_of_vector_env(found, envs)
        _settle_copies(plan, found)
        source = EnvSource.of(found.experiment, plan.factory)
        _check_other_configs(found.experiment, source, envs)
        if plan.kind == "tune":
            _check_searched_arguments(found.experiment, source)
        if plan.opens_every_copy and envs.kind == "python":
            _open_every_copy(found.experiment, source)
    used, found.sources = files.result()
    spaces = list(map(describe, spaces_of(envs)))
    found.provenance = replace(used, spaces=spaces, can_render=can_render)
    return found


def env_processes(found: Checked, factory: Factory | EnvSpec | None, cores: int) -> int:
    """For a run that has `cores` to itself and does not say."""
    experiment, seconds = found.experiment, found.step_seconds
    count = min(cores, worthwhile_processes(seconds, experiment.params.num_envs, experiment.steps))
    source = EnvSource.of(experiment, factory)
    if count == 1 or experiment.family in ("offline", "planning") or source.is_isolated:
        return 1
    with users_code(experiment):
        return count if not source.has_twin and steps_alike_anywhere(source, seconds) else 1


def _first_batch(plan: Plan, found: Checked) -> EnvBatch:
    """One copy, or a vector env of an env runner's size."""
    experiment = plan.experiment
    source = replace(EnvSource.of(experiment, plan.factory), keeps_normalizers=True)
    env = source.make(size=_share_of_envs(experiment))
    if experiment.keep_normalizers and has_normalizer(env):
        found.notices["keep_normalizers"] = (
            "The env's normalising wrapper is kept. Its running statistics start anew in each "
            "copy and are not saved, so the policy may score less than it did in training."
        )
    elif not experiment.keep_normalizers:
        env, removed = without_normalizers(env)
        for what in sorted(removed):
            key = f"params.normalize_{what}"
            text = (
                f"The env's wrapper that normalises {what} is taken off, since a saved policy "
                "would not have its running statistics."
            )
            is_fixed = what == OBSERVATIONS and experiment.init_from is not None
            if setting_of(experiment, key) is not UNSET and not is_fixed:
                found.experiment = changed(found.experiment, {key: True}, "wrappers")
                text += f" {key} does its job."
            found.notices[key] = text
    return source.batch_of(env if isinstance(env, VectorEnv) else Stopwatch(env))


def _share_of_envs(experiment: Experiment) -> int:
    return experiment.params.num_envs // max(1, experiment.resources.env_runners)


def _unused_on(envs: EnvBatch, experiment: Experiment) -> dict[str, str]:
    """Notices of settings that do nothing on this env."""
    notices, asked = {}, experiment.max_episode_steps
    if experiment.policy.log_std_init and not envs.decoder.num_continuous:
        notices["log_std_init"] = "policy.log_std_init does nothing: no action is continuous."
    if asked and envs.time_limit and envs.time_limit < asked:
        notices["max_episode_steps"] = (
            f"max_episode_steps does nothing: the env has a TimeLimit of {envs.time_limit:,} steps "
            "of its own. Raise that one."
        )
    return notices


def _check_learning(plan: Plan, found: Checked, envs: EnvBatch) -> None:
    """The algorithm, any others that a search tries, the network and the baseline."""
    experiment = found.experiment
    if plan.starts_from is not None:
        spaces, beginning = plan.starts_from
        try:
            require_same_spaces(spaces, envs, EnvSource.of(experiment))
        except InputError as error:
            raise InputError(f"{beginning} {error}") from None
    others = search_of(experiment)[0].per_algorithm if plan.kind == "tune" else {}
    for each in (*(searched(experiment, {"algorithm": n}, "search") for n in others), experiment):
        found.notices |= require_fit(each, envs)
        if not cluster_address():  # a cluster's nodes may be larger than this one
            require_memory(each, envs)
        _check_network(each, envs)
    if (baseline := experiment.evaluation.baseline) is not None:
        try:
            play(envs, Baseline(baseline, envs), [0], _BASELINE_STEPS)
        except RunError as error:
            raise InputError(f"evaluation.baseline: with its actions: {error}") from None


def _take_size_of_vector_env(found: Checked, envs: EnvBatch) -> None:
    experiment = found.experiment
    if isinstance(envs, VectorBatch) and envs.size != _share_of_envs(experiment):
        total = envs.size * max(1, experiment.resources.env_runners)
        found.notices["vector size"] = (
            f"The vector env has {envs.size} copies of its own choosing, so params.num_envs is "
            f"{total}. To set the number here, give its constructor an argument named num_envs."
        )
        params = experiment.params.model_copy(update={"num_envs": total})
        found.experiment = with_minibatch_cut(experiment.model_copy(update={"params": params}))


def _settle_copies(plan: Plan, found: Checked) -> None:
    """An env that takes any number stays undecided in the settings, and so is tried each time."""
    experiment = found.experiment
    source, reason = find_copies(EnvSource.of(experiment, plan.factory))
    if source.copies == "one_at_a_time":
        if plan.kind == "tune" and search_of(experiment)[0].is_population:
            raise InputError(
                "search.method: a population keeps several trials open, and only one copy of "
                "this env can be open at a time. Use optuna."
            )
        if experiment.params.num_envs > 1:
            raise InputError(
                f"env: only one copy can be open on this machine: {reason}. Set params.num_envs=1 "
                "to train it so. For more, let each copy take a port or a folder of its own from "
                "env_config.worker_index and env_config.vector_index."
            )
    if reason is not None:
        found.notices["copies"] = _COPIES_NOTICES[str(source.copies)].format(reason)
    if source.copies != "any":
        found.experiment = changed(experiment, {"resources.env_copies": source.copies}, "env")


def _check_other_configs(experiment: Experiment, source: EnvSource, envs: EnvBatch) -> None:
    """Those that evaluation and the schedule make the env with."""
    others = {"evaluation.env_config": source.beside_training(experiment)}
    for step in experiment.schedule:
        later = changed(experiment, scheduled_settings(experiment, step), "schedule")
        others[f"schedule.{step}"] = replace(source, config=later.env_config)
    tried = [source.config]
    for key, other in others.items():
        if other.config not in tried:
            tried.append(other.config)
            try:
                with contextlib.closing(replace(other, processes=1).plain_arrays(1)) as made:
                    require_same_spaces(envs, made, other)
                    first_steps(made)
            except InputError as error:
                raise InputError(f"{key}: {error}") from None


def _check_searched_arguments(experiment: Experiment, source: EnvSource) -> None:
    """A misspelt name would fail every trial. A value that the env refuses fails only its own."""
    for dimension in search_of(experiment)[1].axes.values():
        section, _, key = dimension.key.partition(".")
        if section != "env_config" or dimension.start is not UNSET:
            continue
        config = with_values(source.config, {key: dimension.value_at(0.5)})
        try:
            close_env(replace(source, config=config).make())
        except InputError as error:
            if re.search("takes no such argument|unexpected keyword argument", str(error)):
                raise InputError(f"search.space: {error}") from None


def _open_every_copy(experiment: Experiment, source: EnvSource) -> None:
    """As many as training and its evaluation have open together."""
    if source.copies == "one_at_a_time" or source.is_standard or cluster_address():
        return
    runners, total = experiment.resources.env_runners, experiment.params.num_envs
    source = replace(source, processes=1, num_workers=runners)
    evaluating = min(experiment.evaluation.periodic_episodes, total, MAX_PARALLEL_ENVS)
    batches = [(source.beside_training(experiment), evaluating)]
    if experiment.family in ("offline", "planning"):
        batches.append((source, 1))
    else:  # of several env runners the first, since the others' copies are in other processes
        batches.append((replace(source, worker_index=min(runners, 1)), _share_of_envs(experiment)))
    with contextlib.ExitStack() as stack:
        for each, size in batches:
            first_steps(stack.enter_context(contextlib.closing(each.plain_arrays(size))))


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
