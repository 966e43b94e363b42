"""`export --c`: the header acts as Python does, and compiles wherever it is meant to."""

import ctypes
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from rollyard import InputError, RunError
from rollyard.environment.spaces.structure import leaves, pick
from rollyard.policy import c_export
from rollyard.policy.c_export import export_c
from rollyard.policy.c_header import header_of
from tests.random_spaces import nested_spaces
from tests.trials import trained
from tests.unit.test_onnx import untrained

BOX = spaces.Box(-1.0, 1.0, (3,))
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Wdouble-promotion"]
CORTEX = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]
USER = """#include "motor.h"
static motor_state state;
long size(void) { return (long)sizeof state; }
void reset(void) { motor_reset(&state); }
int act(const float *observation, const float *mask, float *action) {
    (void)mask;
#ifdef MOTOR_MASK
    return motor_act(&state, observation, mask, action);
#else
    return motor_act(&state, observation, action);
#endif
}
"""
pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
networks = st.fixed_dictionaries(
    {
        "hidden": st.lists(st.integers(1, 9), max_size=3),
        "activation": st.sampled_from(["tanh", "relu"]),
        "frames": st.integers(1, 3),
        "memory": st.sampled_from(["none", "lstm", "gru"]),
        "memory_size": st.integers(1, 5),
    }
)


def compiled(policy, folder, *command):
    """The file that `command` builds from a user's program. Any warning fails."""
    (folder / "motor.h").write_text(header_of(policy, "motor").text)
    (folder / "user.c").write_text(USER)
    command = [*command, *STRICT, "-o", "built"]
    built = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert (built.returncode, built.stderr) == (0, "")
    return folder / "built"


def flat(space, value):
    parts = [np.ravel(pick(value, path)) for path, _ in leaves(space, "")]
    return np.concatenate(parts).astype(np.float32)


class InC:
    def __init__(self, policy, *options):
        self.policy = policy
        with tempfile.TemporaryDirectory() as folder:
            command = "cc", "-std=c99", "-shared", "-fPIC", *options, "user.c", "-lm"
            self.library = ctypes.CDLL(compiled(policy, Path(folder), *command))

    def act(self, observation, mask=()):
        """The status and the action."""
        space = self.policy.action_space
        arrays = np.float32(observation), np.float32(mask), 0 * flat(space, space.sample())
        return self.library.act(*(array.ctypes for array in arrays)), arrays[-1]


def assert_acts_alike(policy):
    in_c, space, rng = InC(policy), policy.observation_space, np.random.default_rng(0)
    space.seed(0)
    decoder = policy._decoder
    for step in range(8):
        if step % 4 == 0:
            policy.reset()
            in_c.library.reset()
        observation, mask = space.sample(), rng.random(decoder.num_options) < 0.5
        mask[decoder.option_starts[:-1] + rng.integers(decoder.choices)] = True
        expected = policy.act(observation, **({"action_mask": mask} if policy.masked else {}))
        status, action = in_c.act(flat(space, observation), mask)
        assert status == 0
        np.testing.assert_allclose(action, flat(policy.action_space, expected), atol=1e-4)
    assert in_c.library.size() == header_of(policy, "motor").ram


@settings(max_examples=40)
@given(nested_spaces, nested_spaces, networks, st.booleans())
def test_the_header_takes_pythons_actions(observations, actions, network, masked):
    has_choices = untrained(observations, actions)._decoder.num_options > 0
    assert_acts_alike(untrained(observations, actions, masked and has_choices, **network))


@pytest.mark.parametrize(
    ("env", "algorithm"),
    [
        ("Pendulum-v1", "sac"),
        ("Pendulum-v1", "td3"),
        ("CartPole-v1", "rainbow"),
        ("Taxi-v3", "dqn"),
    ],
)
def test_it_also_does_for_each_trained_family(env, algorithm, tmp_path):
    params = {"learning_starts": 100}
    policy = trained(env, algorithm, 200, params=params, policy={"hidden": [8]})[0].export_policy()
    assert_acts_alike(policy)
    assert export_c(policy, tmp_path / "policy.h").is_checked


@pytest.mark.parametrize(
    "compiler",
    [
        ["cc", "-std=c99"],
        ["c++", "-std=c++11", "-xc++"],
        ["arm-none-eabi-gcc", "-std=c99", *CORTEX],
    ],
    ids=lambda command: command[0],
)
@pytest.mark.parametrize("memory", ["none", "lstm", "gru"])
def test_it_compiles_without_a_warning_and_needs_only_the_maths_library(compiler, memory, tmp_path):
    if not shutil.which(compiler[0]):
        pytest.skip(f"{compiler[0]} is not installed")
    observations = spaces.Dict({"*/ odd ??/": BOX, "gear": spaces.Discrete(3)})
    actions = spaces.Tuple([spaces.Discrete(4), spaces.Box(0, np.inf), spaces.Box(0, 9, dtype=int)])
    policy = untrained(observations, actions, True, memory=memory, frames=2, hidden=[8])
    built = compiled(policy, tmp_path, *compiler, "-O2", "-c", "user.c")
    needed = set(subprocess.check_output(["nm", "-u", "-j", built], text=True).split())
    assert needed <= {"tanhf", "floorf", "rintf", "fmaxf", "memmove", "memset", "memcpy"}


@pytest.mark.parametrize("option", ["-O0", "-O2 -ffinite-math-only"])
def test_bad_input_changes_neither_the_state_nor_the_action(option):
    observations = spaces.Tuple([BOX, spaces.Discrete(2, start=1)])
    policy = untrained(observations, spaces.Discrete(2, start=5), True, frames=2)
    in_c, good = InC(policy, *option.split()), [0.1, 0.2, 0.3, 2]
    for bad in ([np.nan, 0, 0, 1], [0, np.inf, 0, 1], [0, 0, 0, 3], [0, 0, 0, 0], [0, 0, 0, 1.5]):
        assert in_c.act(bad, [1, 1]) == (1, 0)
    assert (in_c.act(good, [0, 0]), in_c.act(good, [0, 1])) == ((2, 0), (0, 6))


@pytest.mark.parametrize(
    ("observations", "network", "name", "cause"),
    [
        (BOX, {"memory": "transformer"}, "a.h", "this policy has a transformer"),
        (spaces.Box(0, 255, (16, 16, 3), np.uint8), {}, "a.h", "this policy has images"),
        (BOX, {"hidden": [2048, 2048]}, "a.h", "past the limit of 4,000,000"),
        (BOX, {}, "my-policy.h", "my-policy.h cannot be"),
    ],
)
def test_what_c_cannot_hold_is_named_and_nothing_is_written(
    observations, network, name, cause, tmp_path
):
    with pytest.raises(InputError, match=cause):
        export_c(untrained(observations, BOX, **network), tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_header_that_acts_otherwise_is_not_written(tmp_path, monkeypatch):
    def with_a_fault(*arguments):
        header = header_of(*arguments)
        return header._replace(text=header.text.replace("tanhf(y[i])", "y[i]"))

    monkeypatch.setattr(c_export, "header_of", with_a_fault)
    with pytest.raises(RunError, match="the scores differ"):
        export_c(untrained(BOX, BOX), tmp_path / "policy.h")
    monkeypatch.setenv("PATH", "")
    assert not (tmp_path / "policy.h").exists()
    assert not export_c(untrained(BOX, BOX), tmp_path / "policy.h").is_checked
