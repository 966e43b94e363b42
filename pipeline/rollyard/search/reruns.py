"""The same settings on several seeds."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rollyard.config.schema import Experiment
from rollyard.core.errors import RunError
from rollyard.reports.fixed_episodes import estimate_of
from rollyard.reports.wording import count_of
from rollyard.search.conclusion import conclude_seeds, export, exported_among, reported_scores
from rollyard.search.executor import Executor, role_in_sweep
from rollyard.search.ledger import Ledger
from rollyard.storage import trials
from rollyard.storage.trials import TrialRecord


@dataclass
class Candidate:
    """`record` is the search trial with these settings; `run` names a run trained with them."""

    name: str
    experiment: Experiment
    record: TrialRecord | None = None
    run: str | None = None


def rerun(
    executor: Executor, stage: str, candidates: Sequence[Candidate], seeds: Sequence[int]
) -> list[list[TrialRecord]]:
    """The runs of each candidate, the best first."""
    planned = {}
    for seed in seeds:
        for candidate in candidates:
            name = f"{candidate.name}-seed-{seed}".lstrip("-")
            number = candidate.record.trial if candidate.record else None
            record = TrialRecord(name, stage, seed, number)
            planned[name] = record, candidate.experiment.model_copy(update={"seed": seed})
    ledger = Ledger(executor.run, stage, lambda name, point: planned[name])
    role = role_in_sweep(is_reported=stage != trials.CHOOSE)
    while waiting := {k: each for k, (_, each) in planned.items() if not ledger.has_ended(k)}:
        ledger.begin(len(planned), executor.actors)
        executor.run_experiments(ledger, waiting, role)
        if not ledger.must_run_again:
            break
    in_order = [ledger.records[name] for name in planned]
    return [trials.ranked(in_order[i :: len(candidates)], stage) for i in range(len(candidates))]


def train_seeds(executor: Executor, count: int) -> dict[str, Any]:
    experiment = executor.experiment
    seeds = [(experiment.seed + index) % 2**31 for index in range(count)]
    (runs,) = rerun(executor, trials.SEEDS, [Candidate("", experiment)], seeds)
    require_a_score(runs, "There is no policy")
    export_best(executor, experiment, runs)
    warnings = failure_among(runs) + violations_among(runs) + runs[0].warnings
    names = [run.name for run in sorted(runs, key=lambda run: run.seed)]
    result = estimate_of(scores_of(runs), reported_scores(executor.run, names))
    return conclude_seeds(executor, result, names, warnings)


def violations_among(runs: Sequence[TrialRecord]) -> list[str]:
    if not (count := sum(run.score is not None and run.violation > 0 for run in runs)):
        return []
    return [f"{count} of {count_of(len(runs), 'run')} broke a constraint, which counts as failing."]


def scores_of(runs: Sequence[TrialRecord]) -> dict[int, float | None]:
    return dict(sorted((run.seed, run.feasible_score) for run in runs))


def failure_among(runs: Sequence[TrialRecord]) -> list[str]:
    """A warning that names the most common error, if there was any."""
    failed = [run for run in runs if run.error]
    return [f"{count_of(len(failed), 'run')} failed: {_typical(failed).cause}"] if failed else []


def export_best(executor: Executor, experiment: Experiment, runs: list[TrialRecord]) -> None:
    best = exported_among(executor.run, runs)
    export(executor.run, best.name, experiment.model_copy(update={"seed": best.seed}))


def require_a_score(runs: Sequence[TrialRecord], consequence: str) -> None:
    if all(run.score is None for run in runs):
        typical = _typical(runs)
        error = "\n".join(map(trials.value_text, str(typical.error).splitlines()))
        raise RunError(
            f"{consequence}: every run failed. Of {len(runs)}, {typical.name} said:\n{error}"
        )


def _typical(runs: Sequence[TrialRecord]) -> TrialRecord:
    """A run that failed with the most common error."""
    counts = collections.Counter(run.cause for run in runs)
    return max(runs, key=lambda record: counts[record.cause])
