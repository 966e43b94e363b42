"""An entry of an RL Zoo settings file as an experiment. Its strings are parsed, never run."""

import ast
from pathlib import Path
from typing import Any

from rollyard.config.changes import with_values
from rollyard.config.layers import file_layer
from rollyard.core.errors import InputError, did_you_mean

_SHARED = {"n_envs": 1, "gamma": 0.99, "normalize": False}
_ON_POLICY = _SHARED | {"ent_coef": 0.0, "vf_coef": 0.5, "max_grad_norm": 0.5}
_OFF_POLICY = _SHARED | {"buffer_size": 10**6, "learning_starts": 100, "n_steps": 1}
_DETERMINISTIC = (
    _OFF_POLICY
    | {"learning_rate": 1e-3, "batch_size": 256, "train_freq": 1, "gradient_steps": 1}
    | {"tau": 0.005, "noise_type": "normal", "noise_std": 0.0}
)
_THEIR_CRITICS = {"params.atoms": 1, "params.critic_norm": False, "params.unit_weights": False}
_THEIR_ACTORS = (
    _THEIR_CRITICS
    | {"policy.activation": "relu", "params.max_grad_norm": None, "params.exploration": "none"}
    | {"params.policy_delay": 1, "params.value_limit": 10.0}
)
_THEIR_DETERMINISTIC = _THEIR_ACTORS | {"policy.hidden": [400, 300], "params.saturation_cost": 0.0}
# What Stable-Baselines3 uses where an entry is silent. An algorithm takes just these keys.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ppo": _ON_POLICY
    | {"learning_rate": 3e-4, "n_steps": 2048, "gae_lambda": 0.95, "normalize_advantage": True}
    | {"batch_size": 64, "n_epochs": 10, "clip_range": 0.2, "target_kl": None},
    "a2c": _ON_POLICY
    | {"learning_rate": 7e-4, "n_steps": 5, "gae_lambda": 1.0, "normalize_advantage": False},
    "dqn": _OFF_POLICY
    | {"learning_rate": 1e-4, "batch_size": 32, "train_freq": 4, "gradient_steps": 1}
    | {"target_update_interval": 10_000, "max_grad_norm": 10.0}
    | {"exploration_fraction": 0.1, "exploration_final_eps": 0.05},
    "sac": _OFF_POLICY
    | {"learning_rate": 3e-4, "batch_size": 256, "train_freq": 1, "gradient_steps": 1}
    | {"tau": 0.005},
    "ddpg": _DETERMINISTIC,
    "td3": _DETERMINISTIC
    | {"policy_delay": 2, "target_policy_noise": 0.2, "target_noise_clip": 0.5},
}
# What it takes for an algorithm here to do as theirs does.
_AS_THEIRS: dict[str, dict[str, Any]] = {
    "ppo": {"policy.hidden": [64, 64], "policy.activation": "tanh", "policy.log_std_init": 0.0}
    | {"params.action_noise": "white", "params.exploration": "none"},
    "a2c": {"policy.hidden": [64, 64], "policy.activation": "tanh"},
    "dqn": {"policy.hidden": [64, 64], "policy.activation": "relu"}
    | {"params.double_q": False, "params.dueling": False, "params.exploration": "none"},
    "sac": _THEIR_ACTORS
    | {"policy.hidden": [256, 256], "params.initial_alpha": 1.0, "params.action_noise": "white"}
    | {"params.target_entropy": None, "params.pessimism": "always"},
    "ddpg": _THEIR_DETERMINISTIC,
    "td3": _THEIR_DETERMINISTIC | {"params.pessimism": "always"},
}
_PARAMS = {
    "n_envs": "num_envs",
    "batch_size": "minibatch_size",
    "n_epochs": "epochs",
    "vf_coef": "value_coef",
    "normalize_advantage": "normalize_advantages",
    "target_update_interval": "target_update_steps",
    "exploration_fraction": "exploration_share",
    "exploration_final_eps": "epsilon",
    "target_policy_noise": "target_noise",
}
# A param that may be written as lin_3e-4, and the param that says so here.
_SCHEDULED = {
    "learning_rate": ("lr", "lr_schedule"),
    "clip_range": ("clip", "clip_schedule"),
    "ent_coef": ("entropy_coef", "entropy_schedule"),
}
_OTHER_KEYS = {"n_timesteps": "steps", "env_kwargs": "env_config", "frame_stack": "policy.frames"}
_NO_COUNTERPART = ValueError, TypeError, LookupError, AttributeError, SyntaxError, ArithmeticError


def read_zoo(file: Path, env: str, algorithm: str | None) -> tuple[dict[str, Any], list[str]]:
    """The settings for `env`, and a line for each thing that was not carried over."""
    algorithm = (algorithm or file.stem).lower()
    if algorithm not in _DEFAULTS:
        raise InputError(
            f"{file}: RL Zoo names each file after its algorithm, and those that can be imported "
            f"are {', '.join(_DEFAULTS)}. Name one of them with --algorithm."
        )
    entries = file_layer(file).values
    names = [env, *(["atari"] if env.startswith("ALE/") or "NoFrameskip" in env else []), "default"]
    if not isinstance(entry := next((entries[n] for n in names if n in entries), None), dict):
        raise InputError(f"{file} has no entry for {env}.{did_you_mean(env, map(str, entries))}")
    converter = _Converter(algorithm, _DEFAULTS[algorithm] | entry)
    first = {"env": env, "algorithm": algorithm, "preset": "none"}
    return with_values(first, converter.settings), converter.left


class _Converter:
    def __init__(self, algorithm: str, entry: dict[str, Any]) -> None:
        self._algorithm, self._entry = algorithm, entry
        self._is_off_policy = "buffer_size" in _DEFAULTS[algorithm]
        self.settings, self.left = dict(_AS_THEIRS[algorithm]), list[str]()
        if algorithm == "a2c" and entry.get("use_rms_prop", True):
            self.left.append("use_rms_prop: the optimiser here is Adam.")
        for key, value in entry.items():
            try:
                self.settings |= self._converted(key, value)
            except _NO_COUNTERPART:
                self._leave(key, value)

    def _converted(self, key: str, value: Any) -> dict[str, Any]:
        """Raises if it has no counterpart."""
        if key in _OTHER_KEYS:
            return {_OTHER_KEYS[key]: _literal(value)}
        if key == "policy" and value in ("MlpPolicy", "CnnPolicy", "MultiInputPolicy"):
            return {}  # the network follows from the observations
        if key == "policy_kwargs":
            return self._network(_literal(value))
        if (key, value) == ("replay_buffer_class", "HerReplayBuffer") and self._is_off_policy:
            return {"params.her": True}
        if key == "env_wrapper":
            return {"wrappers": self._wrappers(value if isinstance(value, list) else [value])}
        if (key, value) in (("use_sde", False), ("use_rms_prop", False), ("ent_coef", "auto")):
            return {}
        if key == "ent_coef" and self._algorithm == "sac":
            if not str(value).startswith("auto_"):
                self.left.append(
                    f"ent_coef: {value!r:.200} is not fixed here, but where it starts."
                )
            return {"params.initial_alpha": float(str(value).removeprefix("auto_"))}
        if key not in _DEFAULTS[self._algorithm]:
            raise KeyError(key)
        return {f"params.{name}": each for name, each in self._params(key, value).items()}

    def _params(self, key: str, value: Any) -> dict[str, Any]:
        if key in _SCHEDULED:
            name, schedule = _SCHEDULED[key]
            shape = "linear" if str(value).startswith("lin_") else "constant"
            return {name: float(str(value).removeprefix("lin_")), schedule: shape}
        if key == "normalize":
            given = _literal(value)
            parts = given if isinstance(given, dict) else {"norm_obs": given, "norm_reward": given}
            for other in parts.keys() - {"norm_obs", "norm_reward"}:
                self._leave(f"normalize.{other}", parts[other])
            return {
                "normalize_observations": parts.get("norm_obs", True),
                "normalize_rewards": parts.get("norm_reward", True),
            }
        if key == "n_steps":
            return {"n_step" if self._is_off_policy else "rollout_steps": value}
        if key == "train_freq":
            return {"rollout_steps": int(value)}
        if key == "gradient_steps":
            if value < 0:  # as many as there were env steps
                return {"updates_per_step": 1.0}
            return {"updates_per_step": value / (self._entry["train_freq"] * self._entry["n_envs"])}
        if key == "learning_starts":
            random_steps = {} if self._algorithm == "dqn" else {"random_steps": value}
            return {key: max(value, 1)} | random_steps
        if key == "noise_type":
            if value == "ornstein-uhlenbeck":
                self.left.append("noise_type: the correlated noise here is pink noise.")
            return {"action_noise": {"normal": "white", "ornstein-uhlenbeck": "pink"}[value]}
        return {_PARAMS.get(key, key): value}

    def _network(self, keywords: dict[str, Any]) -> dict[str, Any]:
        settings = {}
        for key, value in keywords.items():
            name = str(value).rpartition(".")[2].lower()
            if key == "activation_fn" and name in ("tanh", "relu"):
                settings["policy.activation"] = name
            elif key == "log_std_init" and not (self._is_off_policy or self._entry.get("use_sde")):
                # With use_sde it scales a matrix of noise, and would here leave almost none.
                settings["policy.log_std_init"] = value
            elif key == "net_arch":
                sides = value if isinstance(value, dict) else {"pi": value}
                settings["policy.hidden"] = sides["pi"]
                for side in (side for side, widths in sides.items() if widths != sides["pi"]):
                    self._leave(f"policy_kwargs.net_arch.{side}", sides[side])
            else:
                self._leave(f"policy_kwargs.{key}", value)
        return settings

    def _wrappers(self, entries: list[Any]) -> list[Any]:
        """Only Gymnasium's own are kept, since making any other would run what the file names."""
        kept = []
        for entry in entries:
            (name,) = entry if isinstance(entry, dict) else [entry]
            if name.startswith("gymnasium.wrappers.") and ":" not in name:
                kept.append(entry)
            else:
                self._leave("env_wrapper", name)
        return kept

    def _leave(self, key: str, value: Any) -> None:
        self.left.append(f"{key}: {value!r:.200}")


def _literal(value: Any) -> Any:
    """The Zoo calls `eval` on a string such as "dict(net_arch=[64], activation_fn=nn.ReLU)"."""
    if not isinstance(value, str):
        return value
    return _value_of(ast.parse(value.strip(), mode="eval").body)


def _value_of(node: ast.expr) -> Any:
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
        return {keyword.arg: _value_of(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.Dict):
        keys = [ast.literal_eval(key or "") for key in node.keys]
        return dict(zip(keys, map(_value_of, node.values), strict=True))
    if isinstance(node, ast.List):
        return list(map(_value_of, node.elts))
    if isinstance(node, ast.Attribute):
        return ast.unparse(node)
    return ast.literal_eval(node)
