"""The same settings on several seeds."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rollyard.errors import RunError
from rollyard.experiment.schema import Experiment
from rollyard.results.comparison import estimate
from rollyard.results.wording import count_of
from rollyard.sweep.runner import Runner
from rollyard.sweep.winner import conclude_seeds, export
from rollyard.tracking import trials
from rollyard.tracking.trials import TrialRecord


@dataclass
class Candidate:
    """`record` is the search trial that had these settings, and `run` has a policy of theirs."""

    name: str
    experiment: Experiment
    record: TrialRecord | None = None
    run: str | None = None


def rerun(
    runner: Runner, stage: str, candidates: Sequence[Candidate], seeds: Sequence[int]
) -> list[list[TrialRecord]]:
    """The runs of each candidate, the best first."""
    planned = {}
    for seed in seeds:
        for candidate in candidates:
            name = f"{candidate.name}-seed-{seed}".lstrip("-")
            number = candidate.record.trial if candidate.record else None
            record = TrialRecord(name, stage, seed, number)
            planned[name] = record, candidate.experiment.model_copy(update={"seed": seed})
    by_name = runner.repeat(list(planned.values()), is_reported=stage != trials.CHOOSE)
    in_order = [by_name[name] for name in planned]
    return [best_first(in_order[index :: len(candidates)]) for index in range(len(candidates))]


def train_seeds(runner: Runner, count: int) -> dict[str, Any]:
    experiment = runner.experiment
    seeds = [(experiment.seed + index) % 2**31 for index in range(count)]
    (runs,) = rerun(runner, trials.SEEDS, [Candidate("", experiment)], seeds)
    require_a_score(runs, "There is no policy")
    export_best(runner, experiment, runs)
    warnings = failure_among(runs) + runs[0].warnings
    names = [run.name for run in sorted(runs, key=lambda run: run.seed)]
    return conclude_seeds(runner.run, experiment, estimate(scores_of(runs)), names, warnings)


def best_first(runs: Sequence[TrialRecord]) -> list[TrialRecord]:
    return sorted(runs, key=trials.standing)


def scores_of(runs: Sequence[TrialRecord]) -> dict[int, float | None]:
    return dict(sorted((run.seed, run.score) for run in runs))


def failure_among(runs: Sequence[TrialRecord]) -> list[str]:
    """A warning with the most common, if there was any."""
    failed = [run for run in runs if run.error]
    return [f"{count_of(len(failed), 'run')} failed: {_usual(failed).cause}"] if failed else []


def export_best(runner: Runner, experiment: Experiment, runs: list[TrialRecord]) -> None:
    best = runs[0]
    export(runner.run, best.name, experiment.model_copy(update={"seed": best.seed}))


def require_a_score(runs: Sequence[TrialRecord], consequence: str) -> None:
    if all(run.score is None for run in runs):
        usual = _usual(runs)
        error = "\n".join(map(trials.value_text, str(usual.error).splitlines()))
        raise RunError(
            f"{consequence}: every run failed. Of {len(runs)}, {usual.name} said:\n{error}"
        )


def _usual(runs: Sequence[TrialRecord]) -> TrialRecord:
    counts = collections.Counter(run.cause for run in runs)
    return max(runs, key=lambda record: counts[record.cause])
