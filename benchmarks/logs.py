"""Learning from logs with no env, judged by the simulators that wrote them.

python -m benchmarks.logs [gain] [coverage] [claims] [choice] [growth]

Every log has a seed from 1,000 on, and those chose nothing.
"""

import contextlib
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.commands import chosen_names, cpu_seconds_of_commands, rollyard_train
from benchmarks.goals import Goals, checked_goals, iqm
from benchmarks.hidden_worlds import Dosing, Heating, Maintenance, Offers, Placebo, Pricing, World
from rollyard import load_policy
from rollyard.config import yaml_text
from rollyard.config.layers import keyword_layer
from rollyard.config.loading import resolve
from rollyard.config.schema import Experiment
from rollyard.core.records import Plan
from rollyard.core.scores import Score
from rollyard.storage.run_folder import RunFolder
from rollyard.tasks.logs.decisions import decisions_of
from rollyard.tasks.logs.parts import scored_part
from rollyard.training.trial import Trial

FIRST_SEED = 1000
EPISODES = {Pricing: 20_000, Placebo: 20_000, Dosing: 2000}
EPISODES |= {Offers: 20_000, Heating: 3000, Maintenance: 1500}
_GAIN_GOALS = {Pricing: 4.25, Dosing: 7.0}
_LOGS_FOR_COVERAGE = {Pricing: 100, Dosing: 40, Offers: 10, Heating: 10, Maintenance: 10}
_CANDIDATES: list[dict[str, Any]] = [
    {"algorithm": "bc"},
    *({"algorithm": "marwil", "params.beta": beta} for beta in (1, 10)),
    *({"params.beta": beta, "params.expectile": 0.7} for beta in (1, 3, 30)),
    *({"params.beta": beta} for beta in (3, 10)),
    *({"params.lr": lr} for lr in (2e-5, 2e-4)),
    {"params.gamma": 0, "params.weight_decay": 30},
    {"policy.hidden": [2]},
]


@contextlib.contextmanager
def logged(world: World, seed: int, share: float = 0.4, times: int = 1) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "logs.csv")
        world.logs(times * EPISODES[type(world)], seed, share).to_csv(file, index=False)
        yield file


def experiment_on(file: Path, world: World, has_probabilities: bool, **settings: Any) -> Experiment:
    layer = keyword_layer({"columns": world.columns(has_probabilities)} | settings)
    return resolve(file, layer).experiment.task().check(Plan()).experiment


def last_policy(experiment: Experiment) -> Any:
    trainer = experiment.spec.build_trainer(experiment, None)
    trainer.train_until(experiment.steps)
    return trainer.export_policy()


def whole_command(file: Path, world: World) -> tuple[dict[str, Any], float]:
    """The result of `rollyard train` with the defaults, and its CPU seconds."""
    settings = {"dataset": str(file), "columns": world.columns(), "storage": str(file.parent)}
    (experiment := file.with_suffix(".yaml")).write_text(yaml_text.dump(settings))
    before = cpu_seconds_of_commands()
    return rollyard_train(str(experiment), {}, True), cpu_seconds_of_commands() - before


def gain(goals: Goals) -> None:
    print("| logs | the old rule | the policy | each log | its estimates | CPU seconds |")
    for world in (kind() for kind in _LOGS_FOR_COVERAGE):
        values, estimates, seconds = [], [], []
        for seed in range(FIRST_SEED, FIRST_SEED + 3):
            with logged(world, seed) as file:
                result, spent = whole_command(file, world)
                values.append(world.value(load_policy(result["policy_dir"]).act_batch))
            interval = result["eval_return_ci95"]
            estimates.append("{:.2f} to {:.2f}".format(*interval) if interval else "none")
            seconds.append(spent)
        name, rule = type(world).__name__, world.value(world.rule)
        goals.at_least(f"{name}: the IQM", iqm(values), _GAIN_GOALS.get(type(world), rule))
        each = "; ".join(f"{value:.2f}" for value in values)
        cells = name, f"{rule:.2f}", f"{iqm(values):.2f}", each, "; ".join(estimates)
        print(f"| {' | '.join(cells)} | {statistics.median(seconds):.0f} |", flush=True)


def plain_width(experiment: Experiment, policy: Any) -> float:
    """That of the 95% interval of ordinary importance sampling, with logged probabilities."""
    logs, _ = scored_part(experiment, policy.layout, ())
    agrees = (decisions_of(policy, logs, 0, "") == logs.steps.raw_actions).all(axis=1)
    ratios = (agrees / logs.probabilities).reshape(len(logs.keys), -1)
    values = ratios.prod(axis=1) * logs.returns
    return float(2 * 1.96 * values.std(ddof=1) / np.sqrt(len(values)))


def coverage(goals: Goals) -> None:
    """A log that cannot tell counts as not covering."""
    print("| logs | probabilities | cover | cannot tell | median width | over plain sampling's |")
    for kind, count in _LOGS_FOR_COVERAGE.items():
        world, plain = kind(), []
        scores: dict[bool, list[tuple[Score, float]]] = {True: [], False: []}
        for seed in range(FIRST_SEED + 500, FIRST_SEED + 500 + count):
            with logged(world, seed) as file:
                policy = last_policy(experiment := experiment_on(file, world, True))
                value = world.value(policy.act_batch)
                plain.append(plain_width(experiment, policy) if policy.actions else np.nan)
                scores[True].append((experiment.task().score(policy), value))
                scores[False].append(
                    (experiment_on(file, world, False).task().score(policy), value)
                )
        for has_probabilities, own in scores.items():
            told = [(*score.return_ci95, value) for score, value in own if score.return_ci95]
            covered = sum(low <= value <= high for low, high, value in told)
            width = statistics.median(high - low for low, high, _ in told)
            source = "logged" if has_probabilities else "estimated"
            # Where no episode agrees throughout, plain sampling gives zero with no width at all.
            share = width / np.median([each for each in plain if each > 0] or [np.nan])
            if kind in _GAIN_GOALS:
                goals.at_least(f"{kind.__name__}, {source}: the coverage", covered / count, 0.9)
                goals.at_most(f"{kind.__name__}, {source}: the share of the width", share, 1)
            cells = kind.__name__, source, f"{covered} of {count}", count - len(told)
            print(f"| {' | '.join(map(str, cells))} | {width:.2f} | {share:.2f} |", flush=True)


def claims(goals: Goals) -> None:
    """Every second log has no probabilities. The run chooses its checkpoint as usual."""
    false_claims = 0
    for kind, share, count in ((Placebo, 0.4, 20), (Pricing, 0.0, 10), (Dosing, 0.0, 10)):
        leads = []
        for seed in range(FIRST_SEED + 300, FIRST_SEED + 300 + count):
            with logged(world := kind(), seed, share) as file:
                experiment = experiment_on(file, world, seed % 2 == 0)
                trial = Trial(experiment, RunFolder(file.parent).checkpoints)
                while (summary := trial.advance().summary) is None:
                    pass
            assert summary.score is not None
            leads.append(summary.score.lead_over_baseline_ci95)
        false_claims += (claimed := sum(lead[0] > 0 for lead in leads if lead))
        print(
            f"{kind.__name__}, exploring {share:.0%}: {claimed} of {count} logs claim a gain, and "
            f"{leads.count(None)} cannot tell.",
            flush=True,
        )
    goals.at_most("The false claims", false_claims, 2)


def choice(goals: Goals) -> None:
    """The candidates are ranked as a sweep ranks its trials."""
    for world in (Pricing(), Dosing()):
        shares = []
        for seed in range(FIRST_SEED + 400, FIRST_SEED + 403):
            with logged(world, seed) as file:
                runs = [experiment_on(file, world, True, **each) for each in _CANDIDATES]
                policies, task = list(map(last_policy, runs)), runs[0].task()
                chosen = np.argmax([task.quick_score(policy).score for policy in policies])
            values = np.array([world.value(policy.act_batch, 100_000) for policy in policies])
            shares.append((values[chosen] - values.min()) / np.ptp(values))
        name, each = type(world).__name__, ", ".join(f"{share:.0%}" for share in shares)
        print(
            f"{name}: the chosen one is {each} of the way from the worst to the best.", flush=True
        )
        goals.at_least(f"{name}: the mean share of the way", float(np.mean(shares)), 0.85)


def growth(goals: Goals) -> None:
    for world in (Offers(), Dosing()):
        seconds = []
        for times in (1, 10):
            with logged(world, FIRST_SEED, times=times) as file:
                seconds.append(whole_command(file, world)[1])
        name, rows = type(world).__name__, EPISODES[type(world)] * world.horizon
        print(f"{name}: {seconds[0]:.0f} s for {rows:,} rows, {seconds[1]:.0f} s for ten times.")
        goals.at_most(f"{name}: the time for ten times the rows", seconds[1] / seconds[0], 12)


def main() -> None:
    parts = {each.__name__: each for each in (gain, coverage, claims, choice, growth)}
    torch.set_num_threads(1)
    with checked_goals() as goals:
        for name in chosen_names(parts, __doc__):
            parts[name](goals)


if __name__ == "__main__":
    main()
