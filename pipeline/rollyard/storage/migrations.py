"""All that Rollyard knows of its earlier releases: what they stored, read in today's form.

Any layer may call it, so it imports nothing of Rollyard's but the errors. An entry never leaves.
"""

import hashlib
import importlib
import io
import json
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollyard.core.errors import InputError

State = dict[str, Any]


def require_known_version(version: int, newest: int, what: object) -> None:
    if version > newest:
        raise InputError(
            f"{what} was saved by a newer Rollyard, in format {version}, and this one reads up to "
            f"{newest}. Upgrade Rollyard."
        )


# Settings

# Only 0.1.0 kept no provenance. Its users never chose this, so it is no difference between runs.
SETTINGS_WITHOUT_PROVENANCE = {"keep_normalizers": False}
_PLAIN_BUFFER: State = {"level_critic": False, "logged_share": 0.0}
_SCALAR_CRITICS = {"atoms": 1, "value_limit": 10.0, "critic_norm": False, "unit_weights": False}
_SCALAR_CRITICS |= _PLAIN_BUFFER
_PLAIN_CRITICS: dict[str, State] = {
    **dict.fromkeys(("dqn", "rainbow"), _PLAIN_BUFFER),
    "ddpg": _SCALAR_CRITICS | {"policy_delay": 1, "saturation_cost": 0.0},
    "td3": _SCALAR_CRITICS | {"pessimism": "always", "saturation_cost": 0.0},
    "sac": _SCALAR_CRITICS | {"policy_delay": 1, "pessimism": "always"},
}
_NO_DECAY: State = {"weight_decay": 0.0}
_RLLIBS_OFFLINE: dict[str, State] = {
    **dict.fromkeys(("bc", "marwil"), _NO_DECAY),
    "cql": _NO_DECAY | {"squash_actions": True},
    "iql": _NO_DECAY | {"squash_actions": True, "normalize_advantages": False},
}


def stored_settings(values: State) -> State:
    """A stored run's, with the value that it ran with for each key that its release lacked."""
    values = {"keep_normalizers": True} | without_deleted_settings(values)[0]  # 0.1.0
    params, earlier = values.get("params"), dict[str, Any]()
    if isinstance(agents := values.get("agents"), dict):  # this and the rest are 0.2.0's
        values["agents"] = {"identity": False} | agents
    if isinstance(objective := values.get("objective"), dict) and objective.get("subject_to"):
        values["objective"] = {"teach": False} | objective
    if values.get("algorithm") == "alphazero":
        earlier["play_with_env"] = True
    if values.get("algorithm") in _PLAIN_CRITICS:
        earlier |= _PLAIN_CRITICS[values["algorithm"]]
    values = _for_each_algorithm(values, _with_plain_critics)
    if values.get("model"):
        earlier |= {"lora_modules": ["all-linear"], "layouts": "trl"}
    if values.get("algorithm") == "sft":
        earlier["loss_on"] = "completion"
    return values | ({"params": earlier | params} if isinstance(params, dict) else {})


def _for_each_algorithm(values: State, change: Callable[[str, State], State]) -> State:
    """Apply `change` to the settings that a search over algorithms starts each one from."""
    search = values.get("search")
    if not (isinstance(search, dict) and isinstance(starts := search.get("per_algorithm"), dict)):
        return values
    changed = {name: change(name, start) for name, start in starts.items()}
    return values | {"search": search | {"per_algorithm": changed}}


def _with_plain_critics(algorithm: str, settings: State) -> State:
    return settings | {"params": _PLAIN_CRITICS.get(algorithm, {}) | settings.get("params", {})}


def without_deleted_settings(values: State) -> tuple[State, list[str]]:
    """For a file that a release wrote, also one that is trained anew. Returns notices too."""
    algorithm, params = values.get("algorithm"), values.get("params")
    values = _for_each_algorithm(values, _with_own_engine)
    changed = _with_own_engine(algorithm, values)
    if changed is values or not _ran_on_rllib(params):
        return changed, []
    return changed, [f"This file was written for RLlib's {algorithm}. Rollyard's own now runs it."]


def upgrade_step(algorithm: str, key: str, value: Any) -> str | None:
    """For the error about a setting that an earlier release took."""
    is_engine = key == "params.engine" and str(value).lower() == "rllib"
    if algorithm not in ("dqn", "sac", *_RLLIBS_OFFLINE) or not (
        is_engine or key == "params.rllib"
    ):
        return None
    renamed = " Its target_entropy is params.target_entropy." if algorithm == "sac" else ""
    return f"RLlib's {algorithm} has been removed, so leave this out.{renamed}"


def _with_own_engine(algorithm: Any, settings: Any) -> Any:
    """Until 0.2.0, these could be RLlib's, and every file of theirs had `params.rllib`."""
    params = settings.get("params") if isinstance(settings, dict) else None
    if algorithm in _RLLIBS_OFFLINE and isinstance(params, dict):
        if not {"rllib", "num_envs", "lr_schedule"} <= params.keys():
            return settings
        own = {name: value for name, value in params.items() if name != "rllib"}
        return settings | {"params": _RLLIBS_OFFLINE[algorithm] | own}
    is_written_whole = isinstance(params, dict) and {"rllib", "n_step", "gamma"} <= params.keys()
    if algorithm not in ("dqn", "sac") or params is None or not is_written_whole:
        return settings
    own = {name: value for name, value in params.items() if name != "rllib"}
    if _ran_on_rllib(params):
        own["engine"] = "auto"
        if algorithm == "sac":
            own |= {"action_noise": "white", "random_steps": 0}
            if isinstance(target := (params["rllib"] or {}).get("target_entropy"), int | float):
                own["target_entropy"] = target
    return settings | {"params": own}


def _ran_on_rllib(params: Any) -> bool:
    return params.get("engine", "rllib") == "rllib" or bool(params["rllib"])  # 0.1.0 had no other


# Policies and results


def policy_kind(description: State) -> str:
    return str(description.get("kind", "single_agent"))  # 0.1.0 had no other


def pickled_team(attributes: State) -> State:
    return {"_roles": {}, "_newcomers": {}, "_in_roles": {}} | attributes  # 0.2.0 had none


def mean_of_sweep(result: State) -> float | None:
    """0.1.0 stored it only within the estimate."""
    side = "baseline" if result.get("runs") == result.get("baseline_runs") else "best"
    estimate = result.get("estimate") or (result.get("confirmation") or {}).get(side, {})
    mean: float | None = result.get("return_mean", estimate.get("iqm"))
    return mean


# Language models


@dataclass(frozen=True)
class PromptSplit:
    """0.2.0's `Split`, in which each prompt has a rank from 0 to 1 by a hash of it.

    Such a run kept no keys of what it was trained on. A `table` is a `Table` of examples.
    """

    seed: int
    report_below: float
    selection_below: float
    held_out: str | None  # a digest of the prompts of its `evaluation.dataset`

    leak_warning = (
        "This score is too high: release 0.2.0 split this run's conversations between "
        "training and the score. Evaluate it with an evaluation.dataset of new ones."
    )

    def rows_in(self, table: Any) -> tuple[Any, Any]:
        import numpy as np

        digests = (hashlib.sha256(f"{self.seed} {_prompt_of(each)}".encode()) for each in table)
        ranks = np.array([int.from_bytes(each.digest()[:6]) / 2**48 for each in digests])
        is_reported = ranks < self.report_below
        return is_reported, ~is_reported & (ranks < self.selection_below)

    def rows_met(self, is_reported: Any, held_out: Any, is_in_held_out: Any) -> Any:
        """For each row, whether the run was trained on it or chose by it."""
        prompts = "\n".join(sorted(set(map(_prompt_of, held_out or ()))))
        had_held_out = hashlib.sha256(prompts.encode()).hexdigest()[:16] == self.held_out
        return ~is_reported & ~(is_in_held_out & had_held_out)


def prompt_split(stored: State) -> PromptSplit | None:
    """None for a split of today's format."""
    return PromptSplit(**stored) if "report_below" in stored else None


def notices_about_starting_model(folder: Path | None) -> dict[str, str]:
    if folder is None or not (file := folder / "policy.json").is_file():
        return {}
    text = (
        "model: release 0.2.0 kept no record of what this model was trained on. Give an "
        "evaluation.dataset that it has never met."
    )
    return {"chain": text} if prompt_split(json.loads(file.read_bytes())["origin"]["split"]) else {}


def _prompt_of(example: Any) -> str:
    return " ".join(example.plain_prompt.casefold().split())


# Pickles

# Without the leading "rollyard.". The first five are 0.2.0's, and the rest 0.1.0's.
_RLLIB_MODULES = {
    f"algorithms.ppo.rllib.{name}": f"rllib.{name}"
    for name in ("algorithm", "config", "env_runner", "learner", "module")
}
_MOVED_MODULES = _RLLIB_MODULES | {
    "environment.actions": "environment.spaces.actions",
    "environment.batch": "environment.batch.base",
    "environment.inputs": "environment.spaces.inputs",
    "environment.observations": "environment.spaces.observations",
    "environment.states": "environment.spaces.states",
    "errors": "core.errors",
    "policy.mlp": "policy.numpy_networks",
    "policy.score": "core.scores",
    "policy.table": "policy.numpy_networks",
    "policy.world_model": "policy.numpy_networks",
}
_MOVED_NAMES = {
    "environment.observations:ImageLayout": "environment.spaces.fields:ImageLayout",
    "nn.actor_critic:DenseLayers": "nn.torso:DenseLayers",
}


class _RenamingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (old := module.removeprefix("rollyard.")) != module:
            moved = _MOVED_NAMES.get(f"{old}:{name}", f"{_MOVED_MODULES.get(old, old)}:{name}")
            module, name = f"rollyard.{moved}".split(":")
        return super().find_class(module, name)


def unpickle(content: bytes) -> Any:
    """`pickle.loads`, also for classes that have moved since a release pickled them."""
    return _RenamingUnpickler(io.BytesIO(content)).load()


def expose_moved_names_to_rllib() -> None:
    """`Algorithm.from_checkpoint` unpickles a config itself, and takes no unpickler of ours."""
    for old, new in _RLLIB_MODULES.items():
        sys.modules[f"rollyard.{old}"] = importlib.import_module(f"rollyard.{new}")
    batch: Any = importlib.import_module("rollyard.environment.batch")
    batch.Reading = importlib.import_module("rollyard.environment.batch.base").Reading


# Checkpoints of formats 1 and 2, in which each family had files of its own


def saved_limits(saved: list[Any] | None, limits: list[Any], has_reached_target: bool) -> Any:
    """0.1.0 saved no limits. Its trial goes on, unless it has reached the target of today's."""
    return limits if saved is None and has_reached_target else saved


def earlier_loop_state(folder: Path, learner: Any) -> State | None:
    """What `Loop.set_state` takes, or None for a checkpoint of today's format."""
    if (folder / "off_policy.pkl").is_file():
        state = _read(folder / "off_policy.pkl")
        return _loop(state, _samplers(state["sampling"]), _replay_updater(folder, "updater.pkl"))
    if (folder / "planning.pkl").is_file():
        state = _read(folder / "planning.pkl")
        own = {"moments": state["moments"], "networks": state["learner"], "replay": state["replay"]}
        return _loop(state, {0: {key: state[key] for key in ("in_flight", "arena")}}, own)
    if (folder / "team.pkl").is_file():
        return _team(folder)
    if (folder / "stock.pkl").is_file():
        return _from_rllibs_dqn_or_sac(_read(folder / "stock.pkl"), learner)
    if (folder / "offline.pkl").is_file():
        return _from_rllibs_offline(_read(folder / "offline.pkl"), learner)
    return (earlier_ppo_state(folder) or {}).get("loop")


def earlier_ppo_state(folder: Path) -> State | None:
    """What `PPO.set_state` takes. Until format 3, the state was spread over RLlib's components."""
    file = folder / "rllib_checkpoint.json"
    if not file.is_file() or json.loads(file.read_bytes()).get("rollyard_format_version", 1) >= 3:
        return None
    root, parts = _read(folder / "algorithm_state.pkl"), folder / "learner_group/learner"
    env_steps, returns, lengths = root["progress"]
    if (count := root.get("episodes")) is None:  # 0.1.0 counted them only among RLlib's metrics
        total = root["metrics_logger"]["stats"].get("env_runners--num_episodes_lifetime", {})
        count = int(total.get("lifetime_sum", 0))
    episodes = {"count": count, "latest": list(zip(returns, lengths, strict=True))}
    module = _read(parts / "rl_module/default_policy/module_state.pkl")
    network = {name.removeprefix("network."): array for name, array in module.items()}
    learner = _ppo_updater(network, _read(parts / "state.pkl")["trainer"])
    samplers = _samplers(_read(folder / "env_runner/state.pkl").get("collector") or root)
    loop = _loop(root | {"env_steps": env_steps, "episodes": episodes}, samplers, learner)
    if (folder / "imitation.pkl").is_file():
        loop["reward_steps"] = [_read(folder / "imitation.pkl")]
    return root | {"loop": loop}


def _read(file: Path) -> Any:
    return unpickle(file.read_bytes())


def _loop(progress: State, samplers: dict[int, Any], learner: State) -> State:
    counts = {key: progress[key] for key in ("env_steps", "episodes", "masked")}
    return counts | {"sampler": samplers, "learner": learner, "reward_steps": []}


def _samplers(state: State) -> dict[int, Any]:
    """From the state of one collector, or of the remote ones and their unanswered request."""
    collectors = {0: state} if "envs" in state else state.get("remote_collectors", {})
    samplers: dict[int, Any] = {worker: {"pink": None} | own for worker, own in collectors.items()}
    if pending := state.get("pending_request"):
        weights, _, env_steps = pending
        samplers[-1] = weights, env_steps
    return samplers


def _ppo_updater(network: State, updater: State) -> State:
    return {"network": network, "bonus": None} | updater


def _replay_updater(folder: Path, name: str) -> State:
    import numpy as np

    state, files = _read(folder / name), folder / "replay"
    totals = {key.replace("actors_wait", "actor_waits"): n for key, n in state["counts"].items()}
    totals["sum_of_squares"], totals["largest_return"] = state["returns"]
    buffer = {file.stem: np.load(file, mmap_mode="r") for file in files.glob("*.npy")}
    buffer["raw_actions"] = buffer.pop("decisions")
    with np.load(files / "rings.npz") as arrays:
        buffer["rings"] = list(arrays.values())
    return {"infos": None} | dict(state) | {"totals": totals, "buffer": buffer}


def _team(folder: Path) -> State:
    state, state_size = _read(folder / "team.pkl"), 0
    updaters: list[Any]
    if (folder / "learners.pkl").is_file():
        saved = _read(folder / "learners.pkl")
        updaters = [(_ppo_updater(network, own), *rest) for network, own, *rest in saved]
        state_size = len(saved[0][2]["mean"])
    elif (folder / "learner.pkl").is_file():
        updaters = [_replay_updater(folder, "learner.pkl")]
    else:
        folders = (folder / f"learner_{index}" for index in range(len([*folder.glob("learner_*")])))
        updaters = [_replay_updater(each, "updater.pkl") for each in folders]
    for sampler in state["samplers"]:
        sampler["rollouts"] = [_waiting(each, state_size) for each in sampler["rollouts"]]
    # One sampler may have been the trial's own, which is worker 0, or env runner 1.
    samplers = {0: state["samplers"][0], **dict(enumerate(state["samplers"], 1))}
    learner = {"has_roles": False} | state | {"updaters": updaters}
    return _loop(state | {"masked": False}, samplers, learner)


def _waiting(rollouts: Any, state_size: int) -> Any:
    """In 0.2.0, the state of a decision that waited for its outcome followed its features."""
    if not (isinstance(rollouts, tuple) and rollouts[0] and len(rollouts[0]) == 5):
        return rollouts
    (is_open, rewards, inputs, *decisions), sums = rollouts
    own = inputs.features.shape[1] - state_size
    states, inputs = (
        inputs.features[is_open, own:],
        inputs._replace(features=inputs.features[:, :own]),
    )
    return (is_open, rewards, inputs, *decisions, states, None), sums


def _from_rllibs_dqn_or_sac(state: State, learner: Any) -> State:
    """The policy, the scales and the buffer carry over, through the new `OffPolicyLearner`.

    RLlib's critics of SAC have another shape. Ours learn from the buffer while the actor waits.
    """
    mean, std, reward_scale = state["scales"]
    module = state["algorithm"]["learner_group"]["learner"]["rl_module"]["default_policy"]
    updater, (_, columns) = learner.updater, state["buffer"]
    if columns:
        learner.store_logged_steps(**_rllibs_buffer(columns, state))
    tensors = _rllibs_policy(module, updater.network.variant, reward_scale / updater.reward_scale)
    updater.start_from(tensors | {"observation_mean": mean, "observation_std": std})
    for log_alpha in state["adapted"].get("curr_log_alpha", ()):
        updater.agent.log_alpha.fill_(log_alpha)
    progress = {"env_steps": state["steps"], "episodes": state["episodes"], "masked": False}
    notice = (
        "This run was RLlib's, and goes on in Rollyard's own implementation with its policy and "
        "its replay buffer. Adam starts afresh, and so do SAC's critics."
    )
    return _loop(progress, {}, learner.get_state()) | {"notices": {"implementation": notice}}


def _from_rllibs_offline(state: State, learner: Any) -> State:
    """The actor and its normaliser carry over, into the new `OfflineLearner`."""
    module, (mean, std, _) = state["learner"]["rl_module"]["default_policy"], state["scales"]
    parts = "_encoder.", "encoder.actor_encoder.", "pi_encoder.", "_pi_head.", "pi."
    names = [
        name.removesuffix("weight")
        for part in parts
        for name in module
        if name.startswith(part) and name.endswith("weight")
    ]
    tensors = {"observation_mean": mean, "observation_std": std}
    for kind in ("weight", "bias"):
        tensors |= {f"actor.{2 * i}.{kind}": module[name + kind] for i, name in enumerate(names)}
    # The last layer gave the log deviations too, unless those were free.
    last, outputs = f"actor.{2 * len(names) - 2}", learner.network.decoder.num_outputs
    free = (array for name, array in module.items() if name.endswith(".log_std"))
    tensors["log_std"] = next(free, tensors[f"{last}.bias"][outputs:])
    tensors |= {
        f"{last}.{kind}": tensors[f"{last}.{kind}"][:outputs] for kind in ("weight", "bias")
    }
    learner.start_from_tensors(tensors)
    notice = (
        "This run was RLlib's, and goes on in Rollyard's own implementation with its policy. Adam "
        "and any critics start afresh."
    )
    progress = {"env_steps": state["steps"], "episodes": {}, "masked": False}
    own = {"digest": state["digest"], "notices": {"implementation": notice}}
    return _loop(progress, {}, learner.get_state()) | own


def _rllibs_buffer(columns: list[Any], state: State) -> State:
    """As a dataset's columns. Its steps were scaled, and each pointed `ahead` to its next."""
    import numpy as np

    features, actions, rewards, next_features, terminated, ahead, _ = columns
    if state.get("format_version", 1) == 1:  # 0.1.0 counted the later rows of a rollout
        ahead = np.minimum(ahead, 1)
    rows = np.arange(len(ahead))
    ahead = np.where(rows + ahead < len(rows), ahead, 0)
    first_row = rows.copy()  # of each row's episode
    for row in rows[ahead > 0]:
        first_row[row + ahead[row]] = first_row[row]
    order, (mean, std, reward_scale) = np.argsort(first_row, kind="stable"), state["scales"]
    return {
        "features": features[order] * std + mean,
        "raw_actions": actions[order].reshape(len(rows), -1).astype(np.float32),
        "rewards": rewards[order].astype(np.float64) * reward_scale,
        "next_features": next_features[order] * std + mean,
        "has_next": np.ones(len(rows), bool),
        "terminated": terminated[order],
        "ends": ahead[order] == 0,
        "masks": np.zeros((len(rows), 0), bool),
    }


def _rllibs_policy(module: State, variant: Any, value_factor: float) -> State:
    """In an exported policy's form. `value_factor` brings action values to our scale of rewards."""
    parts = ("pi_encoder", "pi") if variant.critics else ("encoder", "af")
    names = [
        name.removesuffix("weight")
        for part in parts
        for name in module
        if name.startswith(f"{part}.") and name.endswith("weight")
    ]
    tensors, last = State(), f"actor.{2 * len(names) - 2}"
    for kind, log_std in (("weight", "log_std_weight"), ("bias", "log_std")):
        tensors |= {f"actor.{2 * i}.{kind}": module[name + kind] for i, name in enumerate(names)}
        outputs = tensors[f"{last}.{kind}"]
        if "qf_encoder.base_encoders.actions.net.mlp.0.weight" in module:  # continuous actions
            outputs, tensors[log_std] = outputs[: len(outputs) // 2], outputs[len(outputs) // 2 :]
        elif not variant.critics and variant.atoms == 1:
            if variant.dueling:
                outputs = outputs - outputs.mean(0) + module[f"vf.net.mlp.0.{kind}"]
            outputs = outputs * value_factor
        tensors[f"{last}.{kind}"] = outputs
    return tensors
