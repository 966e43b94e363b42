"""Any model of Stable-Baselines3 or sb3-contrib is refused, or acts as its `predict` does."""

import copy
from collections import Counter

import gymnasium
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from rollyard import InputError, load_policy
from rollyard.environment.source import EnvSource
from rollyard.policy.sb3_models import import_model

ANY_ACTIONS = ("box", "box", "discrete", "several", "binary")
ACTIONS_OF = {
    sb3.PPO: ANY_ACTIONS,
    sb3.A2C: ANY_ACTIONS,
    sb3.DQN: ["discrete"],
    sb3.SAC: ["box"],
    sb3.TD3: ["box"],
    sb3.DDPG: ["box"],
    sb3_contrib.TRPO: ANY_ACTIONS,
    sb3_contrib.MaskablePPO: ANY_ACTIONS[2:],
    sb3_contrib.QRDQN: ["discrete"],
    sb3_contrib.TQC: ["box"],
    sb3_contrib.RecurrentPPO: ANY_ACTIONS,
    sb3_contrib.CrossQ: ["box"],
    sb3_contrib.ARS: ["box", "discrete"],
}
NEVER_IMPORTED = {sb3_contrib.RecurrentPPO, sb3_contrib.CrossQ, sb3_contrib.ARS}
ACTION_BOUNDS = [(-1, 1), (-0.5, 2), (10, 50), (0, 1e4), (0, 1e7), (-1e9, 1e9), (-1e9, 3)]


def pick(rng, options):
    return options[rng.integers(len(options))]


def observed_field(rng, has_grids=True):
    """In a Dict, a grid of bytes would be too small for their CNN."""
    middle, width = pick(rng, [(0, 1), (0, 3), (30, 20), (0.02, 0.01)])
    shape, dtype = pick(rng, [(1,), (4,), (2, 3)]), pick(rng, [np.float32, np.float32, np.float64])
    box = spaces.Box(middle - width, middle + width, shape, dtype)
    grid = spaces.Box(0, 255, pick(rng, [(7, 7, 3), (2, 4, 5), (4, 5, 1)]), np.uint8)
    others = [spaces.Discrete(5), spaces.MultiDiscrete([2, 4]), spaces.MultiBinary(3)]
    codes = spaces.Box(0, 9, (3, 3, 2), np.uint8)
    return pick(rng, [box] * 6 + [grid, grid, codes] * has_grids + others)


def action_space(rng, kind):
    low, high = np.float32([pick(rng, ACTION_BOUNDS) for _ in range(2)]).T
    return {
        "box": spaces.Box(low, high),
        "discrete": spaces.Discrete(4),
        "several": spaces.MultiDiscrete([2, 3]),
        "binary": spaces.MultiBinary(2),
    }[kind]


class Noise(gymnasium.Env):
    def __init__(self, observations, actions, shift=0):
        self.observation_space, self.action_space = copy.deepcopy((observations, actions))
        self.observation_space.seed(shift)
        self.shift, self.rng = shift, np.random.default_rng(0)

    def seen(self):
        seen = self.observation_space.sample()
        if isinstance(seen, dict):
            return {key: self.shifted(value) for key, value in seen.items()}
        return self.shifted(seen)

    def shifted(self, value):
        return value + self.shift if value.dtype.kind == "f" else value

    def action_masks(self):
        space = self.action_space
        sizes = [2, 2] if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", [4])
        return np.concatenate([self.rng.permutation(size) > 0 for size in sizes])

    def reset(self, *, seed=None, options=None):
        return self.seen(), {}

    def step(self, action):
        return self.seen(), self.rng.random(), False, self.rng.random() < 0.1, {}


class Doubling(FlattenExtractor):
    def forward(self, observations):
        return 2 * super().forward(observations)


def keywords_of(rng, algorithm, is_dict, is_continuous):
    """Small enough to learn in no time. Off-policy models take no gradient step."""
    network = {"net_arch": pick(rng, [[], [8], [8, 6]])}
    if rng.random() < 0.5:
        network["activation_fn"] = pick(rng, [torch.nn.Tanh, torch.nn.ReLU] * 3 + [torch.nn.ELU])
    if algorithm is sb3_contrib.ARS:
        return {"policy_kwargs": network, "n_delta": 1, "zero_policy": False}
    if rng.random() < 0.2:
        network["normalize_images"] = False
    if rng.random() < 0.08 and not is_dict:
        network["features_extractor_class"] = Doubling
    keywords = {"policy_kwargs": network}
    is_on_policy = not issubclass(algorithm, OffPolicyAlgorithm)
    if is_continuous and algorithm not in (sb3.TD3, sb3.DDPG) and rng.random() < 0.25:
        keywords["use_sde"] = True
        network |= {"squash_output": True} if is_on_policy and rng.random() < 0.5 else {}
    if not is_on_policy:
        return keywords | {"buffer_size": 100, "learning_starts": 1000}
    if algorithm is sb3_contrib.RecurrentPPO:
        network["lstm_hidden_size"] = 4
    return keywords | {"n_steps": 32} | ({} if algorithm is sb3.A2C else {"batch_size": 32})


def normalizer_of(rng, observations):
    fields = observations.spaces if isinstance(observations, spaces.Dict) else {None: observations}
    boxes = [key for key, field in fields.items() if isinstance(field, spaces.Box)]
    kind = pick(rng, ["none", "none", "rewards", "observations", "observations", "observations"])
    if kind == "observations" and boxes:
        keys = None if None in fields else boxes[: rng.integers(len(boxes)) + 1]
        more = {"clip_obs": pick(rng, [10, 10, 1.5, 0.5]), "epsilon": pick(rng, [1e-8, 0.1])}
        return {"norm_obs_keys": keys} | more
    return {"norm_obs": False} if kind == "rewards" else None


def vector_env(both, copies, normalizer, shift=0):
    envs = DummyVecEnv([lambda: Noise(*both, shift)] * copies)
    return envs if normalizer is None else VecNormalize(envs, **normalizer)


def trained(rng, algorithm, envs):
    is_dict = isinstance(envs.observation_space, spaces.Dict)
    keywords = keywords_of(rng, algorithm, is_dict, isinstance(envs.action_space, spaces.Box))
    name = ("MultiInput" if is_dict else "Mlp") + "Lstm" * (algorithm is sb3_contrib.RecurrentPPO)
    model = algorithm(f"{name}Policy", envs, seed=int(rng.integers(99)), device="cpu", **keywords)
    if algorithm is not sb3_contrib.ARS:  # whose parameters are set at random just below anyway
        model.train = lambda *arguments, **keywords: None
        model.learn(64)
        del model.train
    for weights in model.policy.parameters():
        torch.nn.init.normal_(weights, 0, 1 / np.sqrt(weights.shape[-1]))
    return model


def put_statistics(rng, folder, envs, both, normalizer):
    """Beside the model, elsewhere, or nowhere. Returns the file that the user names."""
    if normalizer is None:
        return None
    if rng.random() < 0.3:  # those of another run, on another scale
        other = vector_env(both, 1, normalizer, shift=int(pick(rng, [3, 100])))
        other.reset()
        for _ in range(pick(rng, [64, 100])):
            other.step(np.array([both[1].sample()]))
        other.save(folder / "older.pkl")
    place = pick(rng, ["beside", "beside", "beside", "named", "lost"])
    file = folder / "vecnormalize.pkl" if place == "beside" else folder / "far" / "kept.pkl"
    file.parent.mkdir(exist_ok=True)
    envs.save(file)
    return file if place == "named" else None


def is_imported(seed, folder):
    rng = np.random.default_rng(seed)
    algorithm = list(ACTIONS_OF)[seed % len(ACTIONS_OF)]
    observations = observed_field(rng)
    if rng.random() < 0.4 and algorithm not in (sb3_contrib.ARS, sb3_contrib.CrossQ):
        keys = rng.permutation(["a", "b", "c"]).tolist()
        observations = spaces.Dict([(key, observed_field(rng, has_grids=False)) for key in keys])
    if algorithm is sb3_contrib.RecurrentPPO:  # whose LSTM fails on a Discrete
        observations = spaces.Box(-1, 1, (3,))
    both = observations, action_space(rng, pick(rng, ACTIONS_OF[algorithm]))
    normalizer = normalizer_of(rng, observations)
    is_plain = isinstance(observations, spaces.Dict) or observations.dtype.kind == "f"
    if issubclass(algorithm, OffPolicyAlgorithm) and not is_plain:
        normalizer = None  # behind which their replay buffer fails on a Discrete or a grid
    envs = vector_env(both, pick(rng, [1, 1, 2]), normalizer)
    model = trained(rng, algorithm, envs)
    model.save(folder / "model.zip")
    named = put_statistics(rng, folder, envs, both, normalizer)
    source = EnvSource(lambda: Noise(*both))
    try:
        import_model(folder / "model.zip", named, source.plain_batch(1)).policy.save(folder / "out")
    except InputError:
        return algorithm, False
    policy, env = load_policy(folder / "out"), Noise(*both)
    for _ in range(30):
        seen = env.seen()
        mask = env.action_masks() if algorithm is sb3_contrib.MaskablePPO else None
        theirs, _ = model.predict(
            seen if normalizer is None else envs.normalize_obs(seen),
            deterministic=True,
            **({} if mask is None else {"action_masks": mask}),
        )
        # Their tanh spans the bounds in float32, and so has an error in proportion to them.
        is_squashed = model.policy.squash_output and isinstance(both[1], spaces.Box)
        rounding = 1e-5 * (both[1].high - both[1].low) if is_squashed else 0
        error = np.abs(policy.act(seen, action_mask=mask) - theirs)
        assert (error <= 1e-4 * (1 + np.abs(theirs)) + rounding).all(), f"seed {seed}"
    return algorithm, True


@pytest.mark.slow
def test_a_random_model_is_refused_or_acts_as_predict_does(tmp_path):
    counts = Counter()
    for seed in range(6 * len(ACTIONS_OF)):
        (folder := tmp_path / str(seed)).mkdir()
        counts[is_imported(seed, folder)] += 1
    assert {each for each, is_in in counts if is_in} == ACTIONS_OF.keys() - NEVER_IMPORTED
    assert sum(counts[each, True] for each in ACTIONS_OF) > 0.5 * counts.total()
