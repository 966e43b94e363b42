"""Compares acting and updates on a GPU with those on the CPU, and times both.

make gpu-check    # needs only torch, numpy, numba and lazy-loader; ARGS=cpu tries the check itself

A bare GPU machine has neither Gymnasium nor pydantic, so plain objects stand in for the spaces and
the settings, and random numbers for an env. A new algorithm adds its own cases to `CASES`.
"""

import functools
import math
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from rollyard.algorithms.multi_agent.joint.engines import TorchJointEngine
from rollyard.algorithms.multi_agent.joint.losses import Central, Networks, TeamBatch
from rollyard.algorithms.off_policy import update as replay
from rollyard.algorithms.off_policy.network import ReplayNetwork
from rollyard.algorithms.off_policy.variant import (
    ACTION_VALUES,
    DETERMINISTIC,
    GAUSSIAN,
    LOGITS,
    Variant,
)
from rollyard.algorithms.on_policy.engine import Coefficients
from rollyard.algorithms.on_policy.torch_engine import TorchActor
from rollyard.algorithms.on_policy.update import Updater
from rollyard.core.errors import InputError
from rollyard.environment.spaces.inputs import Inputs
from rollyard.environment.spaces.scaling import Scaling
from rollyard.nn.actor_critic import ActorCritic
from rollyard.nn.adam import AdamState
from rollyard.nn.devices import facts_of, training_device
from rollyard.sampling.noise import draw_noise
from rollyard.sampling.rollout import Rollout

_OPTIONS, _STEPS, _SIDE, _UPDATES = 6, 32, 84, 8
_COEFFICIENTS = Coefficients(3e-4, 0.2, 0.01, 0.5, 0.5, math.inf)
# Of the size of the weights' change. A GPU's convolutions round to 10 bits, and bfloat16 to 7.
_TOLERANCE, _BFLOAT16_TOLERANCE = 0.1, 0.5


class Outcome(NamedTuple):
    change: np.ndarray  # of the weights, in the first update
    acting: float  # steps a second
    learning: float


class Layout(NamedTuple):
    before: int = 1
    height: int = _SIDE
    width: int = _SIDE
    after: int = 1


class ImageField(NamedTuple):
    name: str = "observation"
    columns: slice = slice(0, _SIDE**2)
    shape: tuple[int, int] = (_SIDE, _SIDE)
    image: Layout = Layout()


def parts_of(
    hidden: tuple[int, ...], memory: str, has_images: bool, is_continuous: bool = False
) -> tuple[Any, Any, Any, bool, None]:
    """The arguments of a `EncoderNetwork`. It seeds torch, from which the weights are drawn."""
    features, frames = (0, 4) if has_images else (16, 1)
    encoder: Any = SimpleNamespace(num_features=features, images=[ImageField()] * has_images)
    encoder.sets = encoder.tables = encoder.item_columns = ()
    encoder.seen_by_policy = lambda critic_only: np.ones(features, bool)
    encoder.measured = lambda: np.ones(features, bool)
    encoder.blank = lambda rows, options: Inputs(
        np.zeros((rows, features), np.float32),
        np.zeros((rows, frames * _SIDE**2 * has_images), np.uint8),
        np.ones((rows, options), bool),
        *np.zeros((2, rows, 0), np.float32),
    )
    decoder: Any = SimpleNamespace(choices=np.array([_OPTIONS]), size=1, num_continuous=0)
    decoder.pick = None
    decoder.num_options = decoder.num_outputs = _OPTIONS
    decoder.scaling = Scaling(*np.array([[0.0], [1], [0], [_OPTIONS - 1]]), np.ones(1, bool))
    if is_continuous:
        vars(decoder).update(size=_OPTIONS, num_continuous=_OPTIONS, num_options=0)
    settings: Any = SimpleNamespace(hidden=hidden, memory=memory, memory_size=128, frames=frames)
    vars(settings).update(activation="tanh", log_std_init=0.0, convolutions=None, memory_steps=16)
    settings.critic_only = ()
    settings.needs_torch = memory != "none"
    torch.manual_seed(0)
    return encoder, decoder, settings, True, None


def rollout_of(network: ActorCritic, actor: TorchActor, envs: int) -> tuple[Rollout, Any, float]:
    """The rollout, its inputs where they are left on a GPU, and the seconds spent acting."""
    rng, inputs = np.random.default_rng(0), network.encoder.blank(envs, _OPTIONS)
    inputs = inputs._replace(memory=np.zeros((envs, network.memory_width), np.float32))
    rollout, seconds = Rollout.blank(inputs, 1, _STEPS), 0.0
    actor.start_rollout(rng, 0)
    for t, noise in enumerate(draw_noise(rng, network.decoder, _STEPS, envs)):
        inputs.features[:] = rng.standard_normal(inputs.features.shape)
        inputs.pixels[:] = rng.integers(256, size=inputs.pixels.shape, dtype=np.uint8)
        rollout.inputs.put(t, inputs)
        started = time.perf_counter()
        actor.act(inputs, noise, rollout.raw_actions[t], rollout.log_probs[t])
        seconds += time.perf_counter() - started
    rollout.inputs.put(_STEPS, inputs)
    rollout.rewards[:] = rollout.discounted_returns[:] = rollout.raw_actions[..., 0] == 0
    rollout.terminated[:] = rollout.truncated[:] = False
    rollout.lengths[:] = np.arange(1, _STEPS + 1)[:, None]
    rollout = rollout._replace(final_inputs=rollout.final_inputs.at(slice(0)))
    return rollout, actor.take_inputs_on_gpu(inputs), seconds


def ppo(
    device: torch.device,
    envs: int = 64,
    minibatch_size: int = 256,
    hidden: tuple[int, ...] = (64, 64),
    memory: str = "none",
    has_images: bool = False,
    mixed_precision: bool = False,
    conjugate_gradient: tuple[int, float] | None = None,
) -> Outcome:
    parts = parts_of(hidden, memory, has_images)
    network = ActorCritic(*parts, np.random.default_rng(0)).move_to(device)
    params: Any = SimpleNamespace(epochs=2, minibatch_size=minibatch_size, sequence_steps=16)
    vars(params).update(gamma=0.99, gae_lambda=0.95, clip_rewards=None, level_critic=True)
    for switch in ("observations", "rewards", "advantages"):
        setattr(params, f"normalize_{switch}", True)
    params.exploration = "none"
    params.mixed_precision = mixed_precision and device.type != "cpu"
    is_compiled = device.type == "cpu" and memory == "none" and not has_images and max(hidden) < 513
    engine = "compiled" if is_compiled else "torch"
    updater = Updater(network, params, engine, seed=0, conjugate_gradient=conjugate_gradient)
    target_kl = 0.01 if conjugate_gradient else math.inf
    actor, weights = TorchActor(network, envs), [network.snapshot().weights]
    for _ in range(2):  # the first time, kernels are loaded
        rollout, on_gpu, acting = rollout_of(network, actor, envs)
        started = time.perf_counter()
        updater.update(rollout, _COEFFICIENTS._replace(target_kl=target_kl), 0, on_gpu)
        learning = time.perf_counter() - started
        weights.append(network.snapshot().weights)
    return Outcome(weights[1] - weights[0], envs * _STEPS / acting, envs * _STEPS / learning)


def off_policy(device: torch.device, variant: Variant, has_images: bool = False) -> Outcome:
    """Its learning is in rows of a minibatch a second. It does not act."""
    is_continuous = variant.kind in (DETERMINISTIC, GAUSSIAN)

    def new_network() -> ReplayNetwork:
        parts = parts_of(() if has_images else (256, 256), "none", has_images, is_continuous)
        return ReplayNetwork(*parts, variant=variant).move_to(device)

    params = SimpleNamespace(buffer_size=1024, num_envs=8, minibatch_size=256, learning_starts=1)
    vars(params).update(n_step=3, gamma=0.99, tau=0.005, target_update_steps=100, engine="auto")
    vars(params).update(normalize_observations=True, normalize_rewards=True, reward_limit=math.inf)
    vars(params).update(exploration="none", prioritized=False, max_grad_norm=10, updates_per_step=1)
    params.her = params.level_critic = False
    updater, rng = (
        replay.OffPolicyUpdater(new_network(), new_network(), params, seed=0),
        np.random.default_rng(0),
    )
    network, decoder = updater.network, updater.network.decoder
    rollout = Rollout.blank(network.encoder.blank(8, decoder.num_options), decoder.size, _STEPS)
    features, pixels, masks, *_ = rollout.inputs
    features[:], masks[:] = rng.standard_normal(features.shape), True
    pixels[:] = rng.integers(256, size=pixels.shape, dtype=np.uint8)
    rollout.raw_actions[:] = rng.integers(2, size=rollout.raw_actions.shape)
    rollout.rewards[:] = rollout.discounted_returns[:] = rollout.raw_actions[..., 0]
    rollout.terminated[:] = rollout.truncated[:] = False
    rollout.lengths[:] = np.arange(1, _STEPS + 1)[:, None]
    updater.store(rollout._replace(final_inputs=rollout.final_inputs.at(slice(0))))
    weights = [network.snapshot().weights]
    for _ in range(2):  # the first time, kernels are loaded
        started = time.perf_counter()
        updater.update(0, _UPDATES, _COEFFICIENTS.lr, progress=0.0)
        learning = time.perf_counter() - started
        weights.append(network.snapshot().weights)
    return Outcome(weights[1] - weights[0], math.nan, _UPDATES * params.minibatch_size / learning)


def joint(device: torch.device, has_actors: bool, agents: int = 4, steps: int = 256) -> Outcome:
    """The gradients of QMIX or MADDPG stand for the change. Its learning is in joint steps."""

    def new_networks() -> Networks:
        variant = Variant(LOGITS if has_actors else ACTION_VALUES)
        policy = ReplayNetwork(*parts_of((256, 256), "none", False), variant=variant)
        sizes = (
            [16 + agents * _OPTIONS, 256, agents] if has_actors else [16, 64, (agents + 2) * 32 + 1]
        )
        return Networks([policy.move_to(device)], Central(sizes, "relu", device))

    def numbers(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    online, rng, rows = new_networks(), np.random.default_rng(0), steps * agents
    adams = [AdamState.fresh(each.weights) for each in (*online.policies, online.central)]
    engine = TorchJointEngine(online, new_networks(), adams)
    blank, acting = (
        online.policies[0].encoder.blank(rows, _OPTIONS),
        np.ones((steps, agents), np.float32),
    )
    now, later = (
        [[blank._replace(features=numbers(rows, 16))], acting, numbers(steps, 16)] for _ in range(2)
    )
    rewards = numbers(steps, agents) if has_actors else numbers(steps)
    raw_actions = [rng.integers(_OPTIONS, size=(rows, 1)).astype(np.float32)]
    batch = TeamBatch(now[0], raw_actions, *now[1:], rewards, acting[:, 0] * 0.99, *later)
    for _ in range(2):  # the first time, kernels are loaded
        started = time.perf_counter()
        if has_actors:
            engine.critic_gradient(batch)
            engine.actor_gradients(batch, [np.zeros((rows, _OPTIONS), np.float32)])
        else:
            engine.team_value_gradients(batch)
        gradient = torch.cat([adam.gradient for adam in adams]).numpy(force=True)
        learning = time.perf_counter() - started
    return Outcome(gradient, math.nan, steps / learning)


def language(device: torch.device, algorithm: str, **settings: Any) -> Outcome:
    from benchmarks.gpu_check_language import update

    return Outcome(*update(device, algorithm, **settings))


def sharded_language(device: torch.device) -> Outcome:
    from benchmarks.gpu_check_language import sharded_update

    return Outcome(*sharded_update(device))


def why_it_cannot_run(name: str, device: torch.device) -> str | None:
    if name.startswith("language") and not (find_spec("transformers") and find_spec("peft")):
        return "it needs transformers and peft"
    if name == _SHARDED and device.type == "cuda" and torch.cuda.device_count() < 2:
        return "it needs two cards"
    return None


_SHARDED = "language, grpo with FSDP on two"
_RAINBOW = Variant(ACTION_VALUES, double_q=True, dueling=True, noisy=True, atoms=51)
_SAC = Variant(GAUSSIAN, 2, atoms=48, critic_norm=True, unit_weights=True, policy_delay=2)
_TD3 = _SAC._replace(kind=DETERMINISTIC, target_noise=0.2, target_noise_clip=0.5)
_CNN = functools.partial(ppo, hidden=(), has_images=True)
CASES: dict[str, tuple[Callable[[torch.device], Outcome], float]] = {
    "ppo, 64x64 MLP": (ppo, _TOLERANCE),
    "ppo, 1024x1024 MLP": (
        functools.partial(ppo, envs=256, minibatch_size=2048, hidden=(1024, 1024)),
        _TOLERANCE,
    ),
    "ppo, LSTM": (functools.partial(ppo, memory="lstm"), _TOLERANCE),
    "ppo, GRU": (functools.partial(ppo, memory="gru"), _TOLERANCE),
    "ppo, CNN": (_CNN, _TOLERANCE),
    "ppo, CNN in bfloat16": (functools.partial(_CNN, mixed_precision=True), _BFLOAT16_TOLERANCE),
    "ppo, transformer": (functools.partial(ppo, memory="transformer"), _TOLERANCE),
    "trpo": (functools.partial(ppo, conjugate_gradient=(15, 0.1)), _TOLERANCE),
    "sac": (functools.partial(off_policy, variant=_SAC), _TOLERANCE),
    "td3": (functools.partial(off_policy, variant=_TD3), _TOLERANCE),
    "rainbow, CNN": (functools.partial(off_policy, variant=_RAINBOW, has_images=True), _TOLERANCE),
    "qmix": (functools.partial(joint, has_actors=False), _TOLERANCE),
    "maddpg": (functools.partial(joint, has_actors=True), _TOLERANCE),
    **{
        f"language, {name}": (functools.partial(language, algorithm=name), _TOLERANCE)
        for name in ("sft", "reward_model", "dpo", "ppo", "grpo", "ilql")
    },
    "language, grpo in bfloat16, accumulated and checkpointed": (
        functools.partial(language, algorithm="grpo", saves_memory=True),
        _BFLOAT16_TOLERANCE,
    ),
    _SHARDED: (sharded_language, _TOLERANCE),
}


def main(arguments: list[str]) -> int:
    """The arguments are `cpu`, to compare the CPU with itself, and parts of the cases' names."""
    try:
        device = training_device(is_gpu_asked="cpu" not in arguments)
    except InputError as error:
        sys.exit(f"Error: {error}")
    torch.set_num_threads(1)
    print(f"torch {torch.__version__} on {', '.join(facts_of(device).values())}; one CPU core\n")
    print("| case | differs by | repeats | acting, steps/s | on the CPU | learning | on the CPU |")
    print(f"{'|---' * 7}|")
    failures, parts = [], [word for word in arguments if word != "cpu"]
    for name, (case, tolerance) in CASES.items():
        if parts and not any(part in name for part in parts):
            continue
        if reason := why_it_cannot_run(name, device):
            print(f"| {name} | NOT RUN: {reason} |")
            continue
        on_cpu = functools.partial(language, algorithm="grpo") if name == _SHARDED else case
        reference, first, again = on_cpu(torch.device("cpu")), case(device), case(device)
        error = np.linalg.norm(first.change - reference.change) / np.linalg.norm(reference.change)
        repeats = np.array_equal(first.change, again.change)
        speeds = again.acting, reference.acting, again.learning, reference.learning
        cells = [name, f"{error:.1%}", "yes" if repeats else "NO"]
        cells += ["" if math.isnan(speed) else f"{speed:,.0f}" for speed in speeds]
        print(f"| {' | '.join(cells)} |", flush=True)
        if not (error <= tolerance and repeats):
            failures.append(name)
    if failures:
        print(f"\nThese differ from the CPU or from themselves: {'; '.join(failures)}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
