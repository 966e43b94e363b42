"""Trying what training will do with the user's own code, before anything slow is started."""

import contextlib
from dataclasses import replace

from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from rollyard.config.changes import UNSET, changed, setting_of, with_fitted_params
from rollyard.config.places import cluster_address
from rollyard.config.schema import Experiment
from rollyard.config.search import search_of
from rollyard.core.errors import InputError, RunError, errors_about
from rollyard.core.records import Checked, Plan, Refusal
from rollyard.environment.batch.base import EnvBatch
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
from rollyard.environment.source import EnvSource
from rollyard.environment.spaces.actions import AS_GOOD_AS_INFINITE
from rollyard.environment.spaces.privileged import check_critic_only, seen_by_policy
from rollyard.environment.spaces.structure import describe, rebuild
from rollyard.tasks.env.checks import check_network, check_searched_arguments, other_configs
from rollyard.tasks.env.scoring_envs import MAX_PARALLEL_ENVS
from rollyard.tasks.env.single.defaults import with_critic_group, with_defaults_from
from rollyard.tasks.env.single.episodes import Baseline, play
from rollyard.tasks.env.single.fit import env_spec_of, require_fit
from rollyard.tasks.env.single.measures import check_objective
from rollyard.tasks.env.single.options import WithOptions
from rollyard.tasks.env.single.other_runs import policy_with_reward
from rollyard.tasks.env.single.score import require_same_spaces, spaces_of
from rollyard.tasks.env.single.scoring_envs import AgentEnvs
from rollyard.tasks.env.video import can_record
from rollyard.tasks.preflight import checking, require_room_for, with_searched_algorithms

EnvFactory = Factory | EnvSpec | None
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
    checked = call_in_new_process(name, check_here, isolated, factory, plan, True)
    reason = "trying several copies crashed that process"
    checked.notices["copies"] = _COPIES_NOTICES["one_per_process"].format(reason)
    return checked


def check_here(
    experiment: Experiment, factory: EnvFactory, plan: Plan, is_alone_in_process: bool = False
) -> Checked:
    with checking(experiment, is_alone_in_process) as (checked, files):
        with contextlib.closing(_first_batch(checked, factory, plan)) as envs:
            checked.notices |= quick_check(envs) | _notices_on(envs, experiment)
            files.end_of_env()
            _check_learning(plan, checked, envs)
            can_render = can_record(EnvSource.of(experiment, factory), envs.env)
        checked.require_no_refusal(plan)
        _take_size_of_vector_env(checked, envs)
        _decide_copies(plan, checked, factory)
        _decide_order(checked, factory, envs)
        checked.require_no_refusal(plan)
        source = EnvSource.of(checked.experiment, factory)
        _check_other_configs(checked.experiment, source, envs)
        if plan.kind == "tune":
            check_searched_arguments(checked.experiment, source)
        used, checked.sources = files.result()
        if envs.kind == "python":
            if plan.is_thorough:
                _open_every_copy(checked.experiment, source)
            seconds = envs.env.quickest_step
            checked.env_processes = env_processes(
                checked.experiment, source, seconds, plan.idle_cores
            )
    spaces = list(map(describe, spaces_of(envs)))
    checked.provenance = replace(used, spaces=spaces, can_render=can_render)
    return checked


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


def _first_batch(checked: Checked, factory: EnvFactory, plan: Plan) -> EnvBatch:
    """One copy, or a vector env of an env runner's size."""
    experiment = checked.experiment
    source = replace(EnvSource.of(experiment, factory), keeps_normalizers=True)
    env = source.make(size=_share_of_envs(experiment))
    if experiment.keep_normalizers and has_normalizer(env):
        checked.notices["keep_normalizers"] = (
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
                checked.experiment = changed(checked.experiment, {key: True}, "wrappers")
                text += f" {key} does its job."
            checked.notices[key] = text
    envs = source.batch_of(env if isinstance(env, VectorEnv) else Stopwatch(env))
    # A policy that the run continues from has already fixed the scale of its actions.
    if plan.spaces or envs.decoder.huge_bound or not envs.decoder.has_huge_bounds:
        return envs
    with contextlib.closing(envs):
        huge_bound, checked.notices["huge bounds"] = find_huge_bound(envs)
    checked.experiment = changed(checked.experiment, {"policy.huge_bound": huge_bound}, "env")
    return _first_batch(checked, factory, plan)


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


def _check_learning(plan: Plan, checked: Checked, envs: EnvBatch) -> None:
    """Try the algorithm, any others that a search tries, and the rest of the user's code."""
    checked.experiment = experiment = with_critic_group(checked.experiment, envs)
    if experiment.policy.critic_only:
        check_critic_only(envs.encoder, experiment.policy.critic_only)
    if plan.spaces:
        unseen = experiment.policy.critic_only
        spaces = seen_by_policy(rebuild(plan.spaces[0]), unseen), rebuild(plan.spaces[1])
        try:
            require_same_spaces(spaces, envs, EnvSource.of(experiment), unseen)
        except InputError as error:
            raise InputError(f"{plan.if_spaces_differ} {error}") from None
    if experiment.reward_from is not None:
        teacher = policy_with_reward(experiment.reward_from)
        with errors_about("reward_from"):
            require_same_spaces(teacher, envs, EnvSource.of(experiment))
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
    checked.experiment = experiment = with_defaults_from(experiment, trained_in)
    for each in (*with_searched_algorithms(experiment, plan), experiment):
        checked.notices |= {text: text for text in require_fit(each, trained_in)}
        if not cluster_address():  # a cluster's nodes may be larger than this one
            require_room_for(env_spec_of(each).memory_needs(each, trained_in))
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


def _take_size_of_vector_env(checked: Checked, envs: EnvBatch) -> None:
    experiment = checked.experiment
    if isinstance(envs, VectorBatch) and envs.size != _share_of_envs(experiment):
        total = envs.size * max(1, experiment.resources.env_runners)
        checked.notices["vector size"] = (
            f"The vector env has {envs.size} copies of its own choosing, so params.num_envs is "
            f"{total}. To set the number here, give its constructor an argument named num_envs."
        )
        params = experiment.params.model_copy(update={"num_envs": total})
        checked.experiment = with_fitted_params(experiment.model_copy(update={"params": params}))


def _decide_copies(plan: Plan, checked: Checked, factory: EnvFactory) -> None:
    """Find `resources.env_copies`. A result of "any" is not stored, so it is probed each time."""
    experiment = checked.experiment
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
        checked.notices["copies"] = _COPIES_NOTICES[str(source.copies)].format(reason)
    if source.copies != "any":
        checked.experiment = changed(experiment, {"resources.env_copies": source.copies}, "env")


def _decide_order(checked: Checked, factory: EnvFactory, envs: EnvBatch) -> None:
    """Find `resources.env_has_cycle`. `envs` is the first batch, which has been closed."""
    experiment = checked.experiment
    source = replace(EnvSource.of(experiment, factory), processes=1)
    if source.is_standard:
        return
    if envs.kind == "vector":  # whether it can be scored at all
        with contextlib.closing(AgentEnvs.to_report(source, 1, 0, _ORDER_STEPS)) as scoring:
            order = scoring.order
    else:
        affordable = int(_ORDER_SECONDS / max(envs.env.quickest_step, 1e-9))
        order = source.episode_order(max(_BASELINE_STEPS, affordable))
    note_order(checked, source, order)


def _check_other_configs(experiment: Experiment, source: EnvSource, envs: EnvBatch) -> None:
    for key, other in other_configs(experiment, source).items():
        in_one_process = replace(other, processes=1)
        with errors_about(key), contextlib.closing(in_one_process.array_batch(1)) as made:
            require_same_spaces(envs, made, other)
            first_steps(made)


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
