"""One entry for each algorithm: its params, what it takes, its defaults and its search space."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rollyard.experiment import params

# "own" is Rollyard's on-policy path. "stock" and "offline" are RLlib's.
Family = Literal["own", "stock", "offline", "tabular", "planning"]

UsualValues = dict[str, tuple[float, ...]]

ONE_CHOICE, CHOICES = "one discrete action", "several discrete actions"
CONTINUOUS, MIXED = "continuous actions", "discrete and continuous actions together"
_ANY = ONE_CHOICE, CHOICES, CONTINUOUS, MIXED


@dataclass(frozen=True)
class Algorithm:
    """`search` has the usual values of the params that matter most, beside the learning rate.

    `defaults` are for keys outside `params`, where they differ from PPO's.
    """

    params: type[params.Params]
    family: Family
    actions: tuple[str, ...]
    search: UsualValues
    defaults: dict[str, Any] = field(default_factory=dict)


def _with_relu(steps: float, *hidden: int) -> dict[str, Any]:
    return {"steps": int(steps), "policy": {"hidden": list(hidden), "activation": "relu"}}


_GAMMA: UsualValues = {"gamma": (0.9, 0.95, 0.98, 0.99, 0.995, 0.999)}
_GAE: UsualValues = {"gae_lambda": (0.7, 0.8, 0.9, 0.95, 0.98)}
_ENTROPY: UsualValues = {"entropy_coef": (0.0, 0.001, 0.003, 0.01, 0.03)}
_CLIP: UsualValues = {"clip": (0.1, 0.2, 0.3)}
_PPO = _GAE | _ENTROPY | _CLIP | {"epochs": (2, 4, 10)} | _GAMMA
_REPLAY = _GAMMA | {"n_step": (1, 3, 5), "updates_per_step": (0.0625, 0.125, 0.25)}
_TAU: UsualValues = {"tau": (0.005, 0.02, 0.05)}
_TABLE = _GAMMA | {"epsilon": (0.01, 0.05, 0.2), "exploration_share": (0.1, 0.5, 0.9)}

ALGORITHMS = {
    "ppo": Algorithm(params.PPOParams, "own", _ANY, _PPO),
    "a2c": Algorithm(params.A2CParams, "own", _ANY, _GAE | _ENTROPY | _GAMMA),
    "reinforce": Algorithm(params.ReinforceParams, "own", _ANY, _ENTROPY | _GAMMA),
    "rllib_ppo": Algorithm(params.RllibPPOParams, "stock", _ANY, _PPO, {"steps": 200_000}),
    "appo": Algorithm(
        params.AppoParams, "stock", _ANY, _ENTROPY | _CLIP | _GAMMA, {"steps": 400_000}
    ),
    "impala": Algorithm(params.ImpalaParams, "stock", _ANY, _ENTROPY | _GAMMA, {"steps": 400_000}),
    "dqn": Algorithm(params.DQNParams, "stock", (ONE_CHOICE,), _REPLAY, _with_relu(1e5, 128, 128)),
    "sac": Algorithm(
        params.SACParams,
        "stock",
        (ONE_CHOICE, CONTINUOUS),
        _REPLAY | _TAU,
        _with_relu(3e4, 64, 64),
    ),
    "dreamerv3": Algorithm(
        params.DreamerParams,
        "stock",
        (ONE_CHOICE, CONTINUOUS),
        {"training_ratio": (16, 64, 256), "entropy_coef": (3e-4, 3e-3)},
        {"steps": 10_000},
    ),
    "bc": Algorithm(params.BCParams, "offline", _ANY, {"minibatch_size": (64, 256, 1024)}),
    "marwil": Algorithm(params.MarwilParams, "offline", _ANY, _GAMMA | {"beta": (0.25, 0.5, 1.0)}),
    "cql": Algorithm(
        params.CQLParams,
        "offline",
        (CONTINUOUS,),
        _GAMMA | _TAU | {"conservatism": (0.01, 0.1, 1.0)},
        _with_relu(1e6, 64, 64),
    ),
    "iql": Algorithm(
        params.IQLParams,
        "offline",
        (CONTINUOUS,),
        _GAMMA | {"beta": (3.0, 30.0, 100.0), "expectile": (0.7, 0.8, 0.9)},
        _with_relu(1e6, 64, 64),
    ),
    "q_learning": Algorithm(params.TabularParams, "tabular", (ONE_CHOICE,), _TABLE),
    "sarsa": Algorithm(params.TabularParams, "tabular", (ONE_CHOICE,), _TABLE),
    "value_iteration": Algorithm(
        params.PlanningParams, "planning", (ONE_CHOICE,), _GAMMA, {"steps": 5000}
    ),
    "policy_iteration": Algorithm(
        params.PlanningParams, "planning", (ONE_CHOICE,), _GAMMA, {"steps": 100}
    ),
}


def names_in(*families: Family) -> list[str]:
    return [name for name, entry in ALGORITHMS.items() if entry.family in families]


def names_with(param: str) -> list[str]:
    return [name for name, entry in ALGORITHMS.items() if param in entry.params.model_fields]
