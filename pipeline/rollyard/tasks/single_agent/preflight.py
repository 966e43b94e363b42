"""Trying what training will do with the user's own code, before anything slow is started."""

import contextlib
import sys
from collections.abc import Collection
from dataclasses import replace
from typing import TypeVar

from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from rollyard.config.changes import (
    UNSET,
    changed,
    scheduled_settings,
    searched,
    setting_of,
    with_fitted_params,
    with_values,
)
from rollyard.config.layers import overlay
from rollyard.config.places import cluster_address
from rollyard.config.schema import Experiment
from rollyard.config.search import search_of
from rollyard.core.errors import InputError, RunError
from rollyard.core.records import Checked, Plan, Refusal
from rollyard.core.variables import RAY_NO_TELEMETRY, variables_set
from rollyard.environment.batch.base import EnvBatch, close_env
from rollyard.environment.batch.python import PythonBatch
from rollyard.environment.batch.vector import VectorBatch
from rollyard.environment.checks.copies import (
    find_copies,
    steps_alike_anywhere,
    worthwhile_processes,
)
from rollyard.environment.checks.huge_bounds import find_huge_bound
from rollyard.environment.checks.quick import Stopwatch, first_steps, quick_check
from rollyard.environment.checks.repeats import note_order
from rollyard.environment.goals import why_it_is_no_goal_env
from rollyard.environment.loading.constructors import Factory
from rollyard.environment.loading.normalizing_wrappers import (
    OBSERVATIONS,
    has_normalizer,
    without_normalizers,
)
from rollyard.environment.loading.references import make_callback
from rollyard.environment.loading.separate_process import CrashError, call_in_new_process
from rollyard.environment.recipe import EnvRecipe, users_code
from rollyard.environment.source import EnvSource
from rollyard.environment.spaces.actions import AS_GOOD_AS_INFINITE, ActionDecoder
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.environment.spaces.structure import describe, rebuild
from rollyard.tasks.single_agent.episodes import Baseline, play
from rollyard.tasks.single_agent.fit import env_spec_of, require_fit, require_memory
from rollyard.tasks.single_agent.measures import check_objective
from rollyard.tasks.single_agent.options import WithOptions
from rollyard.tasks.single_agent.other_runs import policy_with_reward
from rollyard.tasks.single_agent.score import require_same_spaces, spaces_of
from rollyard.tasks.single_agent.scoring_envs import MAX_PARALLEL_ENVS, AgentEnvs
from rollyard.tasks.used_files import UsedFiles
from rollyard.tasks.video import can_record

EnvFactory = Factory | EnvSpec | None
Source = TypeVar("Source", bound=EnvRecipe)
_BASELINE_STEPS = 3
# How far into an episode the check looks for a sign that the seed does not decide it.
_ORDER_SECONDS, _ORDER_STEPS = 0.05, 1000
_COPIES_NOTICES = {
    "one_per_process": "Each copy of the env gets a process of its own: in one process, {}.",
    "one_at_a_time": "One copy of the env is open at a time, since {}. Each evaluation closes the "
    "training copy, whose episode then restarts.",
}


def check(experiment: Experiment, factory: EnvFactory, plan: Plan) -> Checked:
    """Any code of the user's is tried in a process of its own, as training will run it."""
    has_own_code = experiment.own_code or experiment.params.names_code
    if EnvSource.of(experiment, factory).is_standard and not has_own_code:
        return check_here(experiment, factory, plan)
    if plan.is_debugged:
        return check_here(experiment, factory, plan, True)
    name = str(experiment.env)
    try:
        return call_in_new_process(name, check_here, experiment, factory, plan, True)
    except CrashError:
        if experiment.resources.env_copies is not None:
            raise
    # Native code often crashes at its second copy. If one copy crashes, so does this retry.
    isolated = changed(experiment, {"resources.env_copies": "one_per_process"}, "env")
    found = call_in_new_process(name, check_here, isolated, factory, plan, True)
    reason = "trying several copies crashed that process"
    found.notices["copies"] = _COPIES_NOTICES["one_per_process"].format(reason)
    return found


def check_here(
    experiment: Experiment, factory: EnvFactory, plan: Plan, is_alone_in_process: bool = False
) -> Checked:
    found, files = Checked(experiment), UsedFiles(experiment)
    if is_alone_in_process:
        files.watch()
    with users_code(experiment):
        with contextlib.closing(_first_batch(found, factory, plan)) as envs:
            found.notices |= quick_check(envs) | _notices_on(envs, experiment)
            files.end_of_env()
            _check_learning(plan, found, envs)
            can_render = can_record(EnvSource.of(experiment, factory), envs.env)
        found.require_no_refusal(plan)
        _take_size_of_vector_env(found, envs)
        _decide_copies(plan, found, factory)
        _decide_order(found, factory, envs)
        found.require_no_refusal(plan)
        source = EnvSource.of(found.experiment, factory)
        _check_other_configs(found.experiment, source, envs)
        if plan.kind == "tune":
            check_searched_arguments(found.experiment, source)
        used, found.sources = files.result()
        if envs.kind == "python":
            if plan.is_thorough:
                _open_every_copy(found.experiment, source)
            seconds = envs.env.quickest_step
            found.env_processes = env_processes(found.experiment, source, seconds, plan.idle_cores)
    found.imports_ray = is_alone_in_process and "ray" in sys.modules
    spaces = list(map(describe, spaces_of(envs)))
    found.provenance = replace(used, spaces=spaces, can_render=can_render)
    return found


def env_processes(
    experiment: Experiment, source: EnvSource, step_seconds: float, cores: int
) -> int:
    """How many processes to step the envs in, if the run has `cores` free and sets no number."""
    count = min(cores, worthwhile_processes(step_seconds, experiment.num_envs, experiment.steps))
    if count == 1 or source.is_isolated or source.has_twin:
        return 1
    if not env_spec_of(experiment).collects_experience:
        return 1
    return count if steps_alike_anywhere(source, step_seconds) else 1


def _first_batch(found: Checked, factory: EnvFactory, plan: Plan) -> EnvBatch:
    """One copy, or a vector env of an env runner's size."""
    experiment = found.experiment
    source = replace(EnvSource.of(experiment, factory), keeps_normalizers=True)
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
    envs = source.batch_of(env if isinstance(env, VectorEnv) else Stopwatch(env))
    # A policy that the run continues from has already fixed the scale of its actions.
    if plan.spaces or envs.decoder.huge_bound or not envs.decoder.has_huge_bounds:
        return envs
    with contextlib.closing(envs):
        huge_bound, found.notices["huge bounds"] = find_huge_bound(envs)
    found.experiment = changed(found.experiment, {"policy.huge_bound": huge_bound}, "env")
    return _first_batch(found, factory, plan)


def _share_of_envs(experiment: Experiment) -> int:
    return experiment.num_envs // max(1, experiment.resources.env_runners)


def _notices_on(envs: EnvBatch, experiment: Experiment) -> dict[str, str]:
    """Notices of settings that do nothing on this env, or that it calls for."""
    notices, asked = {}, experiment.max_episode_steps
    if experiment.policy.log_std_init and not envs.decoder.num_continuous:
        notices["log_std_init"] = "policy.log_std_init does nothing: no action is continuous."
    is_goal_env = not why_it_is_no_goal_env(envs.env, envs.encoder)
    if is_goal_env and setting_of(experiment, "params.her") is not True:
        fix = "params.her=true"
        if "her" not in dict(experiment.params):
            fix = f"algorithm={'sac' if envs.decoder.num_continuous else 'dqn'} {fix}"
        notices["goals"] = (
            "This is a goal env. If its reward is sparse, hindsight experience replay learns from "
            f"the goals that it reaches by chance: try {fix}."
        )
    if asked and envs.time_limit and envs.time_limit < asked:
        notices["max_episode_steps"] = Refusal(
            f"max_episode_steps: no episode would reach {asked:,} steps, since the env has a "
            f"TimeLimit of {envs.time_limit:,} of its own. Raise that one, or leave this out."
        )
    return notices


def _check_learning(plan: Plan, found: Checked, envs: EnvBatch) -> None:
    """Try the algorithm, any others that a search tries, and the rest of the user's code."""
    experiment = found.experiment
    if plan.spaces:
        spaces = rebuild(plan.spaces[0]), rebuild(plan.spaces[1])
        try:
            require_same_spaces(spaces, envs, EnvSource.of(experiment))
        except InputError as error:
            raise InputError(f"{plan.if_spaces_differ} {error}") from None
    if experiment.reward_from is not None:
        teacher = policy_with_reward(experiment.reward_from)
        try:
            require_same_spaces(teacher, envs, EnvSource.of(experiment))
        except InputError as error:
            raise InputError(f"reward_from: {error}") from None
        if not teacher._decoder.is_same_under(envs.decoder.huge_bound):
            raise InputError(
                "reward_from: that reward reads actions on another scale. Set policy.huge_bound="
                f"{teacher._decoder.huge_bound or AS_GOOD_AS_INFINITE:g}."
            )
    trained_in = envs
    if experiment.options:
        trained_in = PythonBatch(
            [WithOptions(envs.env, experiment.options, experiment.option_steps)]
        )
        first_steps(trained_in)
    others = search_of(experiment)[0].per_algorithm if plan.kind == "tune" else {}
    for each in (*(searched(experiment, {"algorithm": n}, "search") for n in others), experiment):
        found.notices |= {text: text for text in require_fit(each, trained_in)}
        if not cluster_address():  # a cluster's nodes may be larger than this one
            require_memory(each, trained_in)
        check_network(each, trained_in.encoder, trained_in.decoder)
    if (baseline := experiment.evaluation.baseline) is not None:
        try:
            play(envs, Baseline(baseline, envs), [0], _BASELINE_STEPS)
        except RunError as error:
            raise InputError(f"evaluation.baseline: with its actions: {error}") from None
    if not experiment.objective.is_the_return:
        check_objective(envs, experiment.objective, experiment.evaluation.max_steps)
    for reference in experiment.callbacks:
        make_callback(reference)


def _take_size_of_vector_env(found: Checked, envs: EnvBatch) -> None:
    experiment = found.experiment
    if isinstance(envs, VectorBatch) and envs.size != _share_of_envs(experiment):
        total = envs.size * max(1, experiment.resources.env_runners)
        found.notices["vector size"] = (
            f"The vector env has {envs.size} copies of its own choosing, so params.num_envs is "
            f"{total}. To set the number here, give its constructor an argument named num_envs."
        )
        params = experiment.params.model_copy(update={"num_envs": total})
        found.experiment = with_fitted_params(experiment.model_copy(update={"params": params}))


def _decide_copies(plan: Plan, found: Checked, factory: EnvFactory) -> None:
    """Find `resources.env_copies`. A result of "any" is not stored, so it is probed each time."""
    experiment = found.experiment
    source, reason = find_copies(EnvSource.of(experiment, factory))
    if source.copies == "one_at_a_time":
        if plan.kind == "tune" and search_of(experiment)[0].is_population:
            raise InputError(
                "search.method: a population keeps several trials open, and only one copy of "
                "this env can be open at a time. Use optuna."
            )
        if experiment.num_envs > 1:
            raise InputError(
                f"env: only one copy can be open on this machine: {reason}. Set params.num_envs=1 "
                "to train it so. For more, let each copy take a port or a folder of its own from "
                "env_config.worker_index and env_config.vector_index."
            )
    if reason is not None:
        found.notices["copies"] = _COPIES_NOTICES[str(source.copies)].format(reason)
    if source.copies != "any":
        found.experiment = changed(experiment, {"resources.env_copies": source.copies}, "env")


def _decide_order(found: Checked, factory: EnvFactory, envs: EnvBatch) -> None:
    """Find `resources.env_has_cycle`. `envs` is the first batch, which has been closed."""
    experiment = found.experiment
    source = replace(EnvSource.of(experiment, factory), processes=1)
    if source.is_standard:
        return
    if envs.kind == "vector":  # whether it can be scored at all
        with contextlib.closing(AgentEnvs.to_report(source, 1, 0, _ORDER_STEPS)) as scoring:
            order = scoring.order
    else:
        affordable = int(_ORDER_SECONDS / max(envs.env.quickest_step, 1e-9))
        order = source.episode_order(max(_BASELINE_STEPS, affordable))
    note_order(found, source, order)


def _check_other_configs(experiment: Experiment, source: EnvSource, envs: EnvBatch) -> None:
    for key, other in other_configs(experiment, source).items():
        try:
            with contextlib.closing(replace(other, processes=1).array_batch(1)) as made:
                require_same_spaces(envs, made, other)
                first_steps(made)
        except InputError as error:
            raise InputError(f"{key}: {error}") from None


def other_configs(experiment: Experiment, source: Source) -> dict[str, Source]:
    """The env with each other `env_config` that the run makes it with, by the key that sets it."""
    others = {
        f"curriculum.{index}": replace(source, config=experiment.with_env_changes(stage.env_config))
        for index, stage in enumerate(experiment.curriculum)
    }
    for step in experiment.schedule:
        later = changed(experiment, scheduled_settings(experiment, step), "schedule")
        others[f"schedule.{step}"] = replace(source, config=later.env_config)
    scored = others["evaluation.env_config"] = source.beside_training(experiment)
    for name, changes in experiment.evaluation.scenarios.items():
        others[f"evaluation.scenarios.{name}"] = replace(
            scored, config=overlay(scored.config, changes)
        )
    distinct: dict[str, Source] = {}
    for key, other in others.items():
        if all(other.config != each.config for each in (source, *distinct.values())):
            distinct[key] = other
    return distinct


def check_searched_arguments(experiment: Experiment, source: EnvRecipe) -> None:
    """A misspelt name would fail every trial. A value that the env refuses fails only its own."""
    unset = {
        dimension.key.removeprefix("env_config."): dimension
        for dimension in search_of(experiment)[1].axes.values()
        if dimension.key.startswith("env_config.") and dimension.start is UNSET
    }

    def type_error_across_range(keys: Collection[str]) -> InputError | None:
        refusal = None
        for place in (0.0, 1.0, 0.5):
            values = {key: unset[key].value_at(place) for key in keys}
            try:
                close_env(replace(source, config=with_values(source.config, values)).make())
                return None
            except InputError as error:
                if not isinstance(error.__cause__ or error, TypeError):
                    return None
                refusal = error
        return refusal

    # One argument may need another, so they are first tried together.
    error = type_error_across_range(unset) if unset else None
    if error is not None and any(type_error_across_range([key]) for key in unset):
        raise InputError(f"search.space: {error}")


def _open_every_copy(experiment: Experiment, source: EnvSource) -> None:
    """Open as many copies as training and its evaluation have open together."""
    if source.copies == "one_at_a_time" or source.is_standard or cluster_address():
        return
    runners, total = experiment.resources.env_runners, experiment.num_envs
    source = replace(source, processes=1, num_workers=runners)
    evaluating = min(experiment.evaluation.periodic_episodes, total, MAX_PARALLEL_ENVS)
    batches = [(source.beside_training(experiment), evaluating)]
    if not env_spec_of(experiment).collects_experience:
        batches.append((source, 1))
    else:  # only the first env runner's copies, since the others' are in other processes
        batches.append((replace(source, worker_index=min(runners, 1)), _share_of_envs(experiment)))
    with contextlib.ExitStack() as stack:
        for each, size in batches:
            first_steps(stack.enter_context(contextlib.closing(each.array_batch(size))))


def check_network(
    experiment: Experiment, encoder: ObservationEncoder, decoder: ActionDecoder
) -> None:
    policy = experiment.policy
    if policy.convolutions is not None and (policy.custom or not encoder.images):
        raise InputError(
            "policy.convolutions: these are for uint8 images of at least 16 x 16, without a "
            "policy.custom. Nothing here would use them, so leave them out."
        )
    if policy.custom or policy.convolutions:  # the others cannot fail, and torch is slow to import
        with variables_set(RAY_NO_TELEMETRY):  # an RLModule imports Ray
            from rollyard.nn.building import build_network
            from rollyard.policy.torch_network import export_actor

            network = build_network(encoder.space, decoder.space, policy, experiment.seed)
            export_actor(network, 0, masked=False)
