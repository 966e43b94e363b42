import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from rollyard import InputError
from rollyard.config import yaml_text
from rollyard.config.layers import command_line_layer, keyword_layer
from rollyard.config.loading import resolve
from rollyard.config.registry import ALGORITHMS

ROOT = Path(__file__).parents[2]


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        file = tmp_path / "trial.yaml"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return resolve(file, command_line_layer(overrides))

    return load


def typed(value):
    return type(value), value


def test_numbers_are_numbers_wherever_they_stand(load):
    experiment = load(
        "env: Foo-v0\nsteps: 1e6\nparams: {lr: 3e-4}\nevaluation: {every: 20_000}\n"
        "env_config: {size: 1e6, rate: 3e-4, mass: 2.0, day: 2024-01-31}\n"
        "search: {space: {params.lr: {log_uniform: [3e-4, 1e6]}}}\n",
        "env_config.count=1e6",
        "params.clip=3e-4",
    ).experiment
    config, bounds = experiment.env_config, experiment.search["space"]["params.lr"]["log_uniform"]
    for value in (experiment.steps, config["size"], config["count"], bounds[1]):
        assert typed(value) == (int, 1_000_000)
    for value in (experiment.params.lr, experiment.params.clip, config["rate"], bounds[0]):
        assert typed(value) == (float, 0.0003)
    assert typed(experiment.evaluation.every) == (int, 20_000)
    assert typed(config["mass"]) == (float, 2.0)
    assert config["day"] == "2024-01-31"


def test_each_layer_wins_over_the_one_before(load):
    text = "env: CartPole-v1\nparams: {epochs: 7, gamma: 0.5}\n"
    params = load(text, "params.gamma=0.25").experiment.params
    assert (params.gae_lambda, params.rollout_steps, params.epochs, params.gamma) == (
        0.95,
        64,
        7,
        0.25,
    )
    assert load(text, "preset=none").experiment.params.rollout_steps == 128


def test_a_hash_on_the_command_line_starts_no_comment(load):
    assert load("env: A", "name=run #2").experiment.name == "run #2"


def test_the_preset_follows_an_env_given_on_the_command_line(load):
    assert load("env: CartPole-v1", "env=MountainCarContinuous-v0").experiment.steps == 200_000


@pytest.mark.parametrize(
    ("text", "overrides", "parts"),
    [
        ("env: A\nparams:\n  gama: 1\n", [], ["trial.yaml:3", "params.gama", "mean params.gamma?"]),
        ("env: A\nlr: 1e-3\n", [], ["trial.yaml:2", "mean params.lr?"]),
        ("env: A\nparams.lr: 1e-3\n", [], ["indented line under `params:`"]),
        ("env: A", ["params.learning_rate=1"], ["command line", "mean params.lr?"]),
        ("env: A\nzzzz: 1", [], ["The keys here are name, env"]),
        ("env: A\nseed: 1\nseed: 2\n", [], ["trial.yaml:3", "seed is already set on line 2"]),
        ("env: A", ["seed=1", "seed=2"], ["seed is set twice"]),
        ("env: A", ["params={lr: 1}", "params.lr=2"], ["params.lr is set twice"]),
        ("env: A\nsteps: 1000.5\n", [], ["trial.yaml:2", "steps: expected a whole number"]),
        ("env: A", ["steps=1e-3"], ["steps: expected a whole number"]),
        ("env: A", ["steps=true"], ["steps: expected a whole number"]),
        ("env: A", ["steps=.inf"], ["steps: expected a whole number"]),
        ("env: A", ["params.lr=fast"], ["params.lr: expected a number, got 'fast'"]),
        ("env: A", ["params.lr=.nan"], ["params.lr", "finite"]),
        ("env: A", ["params.gamma=1.5"], ["params.gamma", "less than or equal to 1"]),
        ("env: A", ["params.engine=compild"], ["Did you mean compiled?"]),
        ("env: A", ["params.target_kl=None"], ["null"]),
        ("env: A", ["policy.hidden=64"], ["policy.hidden: expected a list"]),
        ("env: A\nsteps: '1,500'", [], ["steps: expected a whole number"]),
        ("env: A\nwrappers:\n- Clip:\n  most: 1", [], ["trial.yaml:3", "indented under it"]),
        ("env: A", ["policy.memory=lstm", "params.engine=compiled"], ["plain MLPs"]),
        ("env: A", ["policy.custom_config.width=9"], ["is for a policy.custom"]),
        ("env: A", ["policy={custom: 'a:B', custom_config: {token: hunter2}}"], ["no secret"]),
        ("env: A", ["steps"], ["not KEY=VALUE"]),
        ("env: A", ["params..lr=1"], ["not a dotted path"]),
        ("steps: 5", [], ["trial.yaml", "env is missing"]),
        ("", [], ["expected lines of `key: value`"]),
        ("env: A\nparams:\n\tlr: 1\n  clip: 1", [], ["trial.yaml:3", "not tabs"]),
        ("env: !!python/object/apply:os.getcwd []", [], ["not valid YAML"]),
        (b"env: caf\xe9", [], ["UTF-8"]),
        ("env: A\nparams:\n\xa0\xa0lr: 1\n", [], ["trial.yaml:3", "no-break spaces"]),
        ("env:\xa0A\nseed: 1\n", [], ["no-break spaces"]),
        ("env: A\nenv_config:\n\ta: |\n\t\tb\n\t\t\tc\n", [], ["a tab may be indentation"]),
        (
            "env: A\nparams: {engine: compiled}",
            ["resources.gpus=1"],
            ["trial.yaml:2, command line", "params.engine and resources.gpus"],
        ),
        ("env: A", ["params.num_envs=1", "resources.env_runners=2"], ["at least one"]),
        ("env: A", ["params.rollout_steps=1e9"], ["limit of 16,777,216"]),
        ("env: A\n" + "# padding\n" * 10_000, [], ["limit of 64 KiB"]),
        ("env: " + "[" * 5000 + "]" * 5000, [], ["limit of 32 levels"]),
        ("env: &a [*a]", [], ["limit of 32 levels"]),
        (
            "a0: &a0 [1]\n"
            + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12)),
            [],
            ["limit of 50,000 values"],
        ),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_mistake_is_named_with_its_place_and_fix(load, text, overrides, parts):
    with pytest.raises(InputError) as error:
        load(text, *overrides)
    for part in parts:
        assert part in str(error.value)


CLEAN = "env: CartPole-v1\nalgorithm: ppo\nparams:\n  normalize_rewards: false\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"---\n{CLEAN}...\n",
        CLEAN.replace("ppo", "PPO").replace("false", "No"),
        CLEAN + "policy:\n  # hidden: [8]\n",
        '{"env": "CartPole-v1", "params": {"normalize_rewards": false}}',
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, text):
    assert load(text) == load(CLEAN)


def test_a_minibatch_larger_than_the_batch_is_cut_with_a_notice(load):
    resolved = load("env: A\nparams: {num_envs: 3, rollout_steps: 10, minibatch_size: 64}")
    assert resolved.experiment.params.minibatch_size == 30
    assert "using 30" in resolved.notices[0]


def test_a_single_learner_stays_in_the_trials_process_with_a_notice(load):
    resolved = load("env: A\nresources: {learners: 1}")
    assert resolved.experiment.resources.learners == 0
    assert "own process" in resolved.notices[0]


def test_an_env_file_is_found_from_the_experiment_file(load, tmp_path):
    experiment = load("env: ../envs/shop.py:Shop").experiment
    assert experiment.env == f"{tmp_path.parent}/envs/shop.py:Shop"
    assert experiment.name == "Shop"
    assert load("env: A", "env=shop.py:Shop").experiment.env == f"{Path.cwd()}/shop.py:Shop"


def test_the_resolved_settings_read_back_the_same(load):
    first = load("env: CartPole-v1\nenv_config: {a: '1e6', b: 1000000.0, c: {1: 'no'}, d: 1e-7}")
    again = load(yaml_text.dump(first.experiment.model_dump())).experiment
    assert repr(again) == repr(first.experiment)


def test_python_arguments_take_numpy_values_paths_and_dotted_keys():
    settings = {"steps": np.int64(5), "storage": Path("out"), "policy.hidden": (8, 8)}
    experiment = resolve("A", keyword_layer(settings)).experiment
    assert (experiment.steps, experiment.storage, experiment.policy.hidden) == (5, "out", [8, 8])
    with pytest.raises(InputError, match=r"env_config\.market is a object"):
        keyword_layer({"env_config": {"market": object()}})


def test_an_env_option_that_changes_its_type_gets_a_notice():
    resolved = resolve("A", keyword_layer({"env_config": {"goal": (1, 1), "size": np.int64(3)}}))
    assert resolved.experiment.env_config == {"goal": [1, 1], "size": 3}
    assert [notice[:26] for notice in resolved.notices] == ["env_config.goal is a tuple"]


@pytest.mark.parametrize("count", [4000, 10**7])
def test_settings_that_the_run_could_not_read_back_are_refused(count):
    with pytest.raises(InputError, match="limit of 64 KiB"):
        resolve("A", keyword_layer({"env_config": {"prices": np.full(count, 1 / 3)}}))


def test_storage_defaults_to_its_variable(monkeypatch):
    monkeypatch.setenv("ROLLYARD_STORAGE", "/data/runs")
    assert resolve("A").experiment.storage == "/data/runs"


def test_every_preset_and_example_is_valid():
    presets = {}
    for file in {spec.presets for spec in ALGORITHMS.values()} - {None}:
        presets |= yaml_text.parse(file.read_bytes(), "").value
    assert len(presets) >= 7
    for example in (ROOT / "tuning").rglob("*.yaml"):
        assert resolve(example).notices == []
    for algorithm, by_env in presets.items():
        for preset in by_env.values():
            assert resolve("A", keyword_layer(preset | {"algorithm": algorithm})).notices == []


def test_a_bad_key_exits_2_before_anything_slow_is_imported(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "rollyard", "train", "CartPole-v1"]
    done = subprocess.run(
        [*command, "stepz=1", "--json"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.endswith("Error: command line: unknown key stepz. Did you mean steps?\n")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"ray", "torch", "mlflow", "numba", "gymnasium", "numpy"}
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "text",
    [
        "```yaml\r\nenv: A\r\nsteps: 250\r\nparams:\r\n  lr: 0.5\r\n```\r\n",
        "env: A\nsteps: 250\nparams:\n\tlr: 0.5\n",
        "env: A\nsteps: '2.5e2'\nparams: {lr: '.5', level_critic: 'true'}\nwrappers:\n",
    ],
)
def test_a_fence_tabs_or_quotes_around_numbers_change_nothing(load, text):
    assert load(text).experiment == load("env: A\nsteps: 250\nparams: {lr: 0.5}").experiment


BLOCK = "all:\xa0\xa0x\n\tgo\n\xa0indented\n```\n"


@pytest.mark.parametrize(("indent", "value"), [("  ", BLOCK), ("\t", BLOCK.replace("\t", ""))])
@pytest.mark.parametrize("fence", ["", "```"])
def test_a_fence_or_a_tab_never_changes_a_value(load, indent, value, fence):
    block = "".join(f"{indent * 2}{line}\n" for line in value.splitlines())
    text = f"{fence}\nenv: A\nenv_config:\n{indent}script: |\n{block}{indent}size: 2\n{fence}\n"
    experiment = load(text, "env_config.note=a:\xa0b").experiment
    assert experiment.env_config == {"script": value, "size": 2, "note": "a:\xa0b"}


def test_aliases_of_a_long_value_are_refused_with_their_size(load):
    text = f"env: A\nenv_config:\n  a: &a {'x' * 30_000}\n  b: &b [{'*a,' * 200}]\n"
    with pytest.raises(InputError, match=r"expand to 1,206,030,0\d\d characters"):
        load(f"{text}  c: [{'*b,' * 200}]\n")
