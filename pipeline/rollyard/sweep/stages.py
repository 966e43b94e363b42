"""A sweep: search, choose among the best few on new seeds, and confirm the choice on others."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rollyard.environment.seeds import Draws, Episodes, generator, seed_global_generators
from rollyard.errors import InputError
from rollyard.experiment.changes import UNSET, Settings, setting_of
from rollyard.experiment.loading import to_yaml
from rollyard.experiment.schema import Experiment
from rollyard.experiment.search import search_of
from rollyard.experiment.secrets import redact_dotted
from rollyard.results.comparison import MIN_SEEDS, compare_scores, estimate
from rollyard.sweep.deadline import Deadline
from rollyard.sweep.ledger import Entry, Ledger
from rollyard.sweep.population import population_for
from rollyard.sweep.pruning import CautiousPruning
from rollyard.sweep.reruns import (
    Candidate,
    best_first,
    export_best,
    failure_among,
    require_a_score,
    rerun,
    scores_of,
)
from rollyard.sweep.runner import Runner, duties
from rollyard.sweep.searchers import domains, searcher_for
from rollyard.sweep.trial import trial_at
from rollyard.sweep.winner import Winner, export
from rollyard.tracking import journal, trials
from rollyard.tracking.trials import TrialRecord

# A confirming run over a trial, roughly: it is scored on the plain env, beside a random policy.
_CONFIRMING_COST = 1.5
# An overrun of `search.minutes` up to this factor is not worth a notice.
_TOLERATED = 1.25


class Sweep:
    def __init__(self, runner: Runner) -> None:
        self._experiment, self._run = runner.experiment, runner.run
        self._search, self._space = search_of(self._experiment)
        self._runner = replace(runner, parallel=self._search.parallel)
        self._start = Candidate("start", trial_at(self._experiment, {})[0])
        self._leader: TrialRecord | None = None

    def run(self) -> Winner:
        search = self._search
        first = self._experiment.seed + int(
            generator(self._experiment.seed, Draws.FRESH_SEEDS).integers(1000, 100_000)
        )
        seeds = [(first + n) % 2**31 for n in range(search.finalist_seeds + search.confirm_seeds)]
        finalists = self._finalists(self._explore())
        chosen = self._choose(finalists, seeds[: search.finalist_seeds])
        return self._confirm(chosen, seeds[search.finalist_seeds :])

    def _explore(self) -> list[Entry]:
        experiment, search, runner = self._experiment, self._search, self._runner
        deadline = self._deadline()
        scheduler, judged_at = self._scheduler()
        seed_global_generators(experiment.seed, Episodes.SELECTION)  # Tune's PBT draws from them

        def on_result(entry: Entry) -> None:
            record = entry.record
            if record.score is not None:
                is_whole = record.status == trials.FINISHED
                deadline.note(
                    record.seconds, 1 if is_whole else record.env_steps / experiment.steps
                )
            self._keep_if_leading(entry)

        runner.begin(trials.SEARCH, None if search.minutes else search.trials)
        entries = runner.stage(
            Ledger(self._run, self._describe, on_result, search.is_population),
            {
                "experiment": to_yaml(experiment),
                "point": domains(self._space),
                "duties": duties(is_reported=False, judged_at=judged_at),
            },
            stop=deadline if search.is_population else None,
            search_alg=searcher_for(search, self._space, experiment.seed, runner.at_once, deadline),
            scheduler=scheduler,
            num_samples=search.trials,
        )
        if (minutes := deadline.expected_seconds / 60) > _TOLERATED * (search.minutes or minutes):
            text = (
                f"search.minutes: the later stages are not cut short, so the sweep will take about "
                f"{minutes:.1f} minutes. Fewer finalist_seeds or confirm_seeds would shorten it."
            )
            journal.append(self._run.journal_file, {"kind": "notice", "text": text})
        return entries

    def _deadline(self) -> Deadline:
        search, rounds_for = self._search, self._runner.rounds_for
        rounds = (
            (not search.is_population)  # the trials in flight
            + rounds_for((search.finalists + 1) * search.finalist_seeds)
            + rounds_for(2 * search.confirm_seeds) * _CONFIRMING_COST
        )
        stages = bool(search.finalist_seeds) + bool(search.confirm_seeds) + 1  # and the report
        return Deadline(search.minutes, self._run.manifest()["started"], rounds, stages)

    def _scheduler(self) -> tuple[Any, Sequence[int]]:
        """With the env steps at which it judges a trial."""
        steps, spacing = self._experiment.steps, self._experiment.milestone_spacing
        if self._search.is_population:
            population = population_for(self._experiment, self._search.method, self._space)
            return population, range(spacing, steps, spacing)
        pruning = CautiousPruning(steps)
        return (pruning, pruning.rungs) if self._search.prune else (None, [])

    def _describe(self, number: int, config: dict[str, Any]) -> tuple[TrialRecord, Experiment]:
        settings = self._space.settings_at(config["point"])
        try:
            experiment, settings = trial_at(self._experiment, settings)
        except InputError:  # the trial finds the same, and fails with it
            experiment = self._start.experiment
        record = TrialRecord(
            f"{number:03}",
            trials.SEARCH,
            experiment.seed,
            number,
            redact_dotted(settings),
            number == 0,
        )
        return record, experiment

    def _keep_if_leading(self, entry: Entry) -> None:
        """So that a sweep which is cut short still leaves its best settings and policy."""
        record = entry.record
        if record.score is None:
            if self._leader is not None and self._leader.name == record.name:  # it has failed
                self._leader = None
                self._run.best_file.unlink()
        elif self._leader is None or trials.standing(record) < trials.standing(self._leader):
            self._leader = replace(record)
            export(self._run, record.name, self._replayable(entry))

    def _replayable(self, entry: Entry) -> Experiment:
        """A trial's first settings, and as a schedule what population-based training changed."""
        (_, settings), *changes = entry.lineage
        experiment = trial_at(self._experiment, settings)[0]
        schedule = dict(experiment.schedule)
        for step, later in changes:
            schedule[step] = {k: v for k, v in later.items() if (k, v) not in settings.items()}
            settings = later
        return experiment.model_copy(update={"schedule": schedule})

    def _finalists(self, entries: list[Entry]) -> list[Candidate]:
        """The best few that differ, and the starting settings unless they failed."""
        require_a_score(entries, "There is no best trial")
        scored = [entry for entry in best_first(entries) if entry.record.score is not None]
        start, finalists = self._start, list[Candidate]()
        for entry in [e for e in scored if e.record.status == trials.FINISHED] or scored:
            record = entry.record
            if len(finalists) == self._search.finalists and record.trial != 0:
                continue
            found = Candidate(record.name, self._replayable(entry), record, record.name)
            if all(found.experiment != finalist.experiment for finalist in finalists):
                if found.experiment == start.experiment:
                    start.record, start.run, found = record, record.name, start
                if found is start or len(finalists) < self._search.finalists:
                    finalists.append(found)
        # In a population, the first trial may have become a copy of another.
        return finalists + [start] * (self._search.is_population and start.record is None)

    def _choose(self, finalists: list[Candidate], seeds: Sequence[int]) -> Candidate:
        if len(finalists) == 1 or not seeds:
            return finalists[0]
        results = rerun(self._runner, trials.CHOOSE, finalists, seeds)
        records = []
        for finalist, runs in zip(finalists, results, strict=True):
            result = estimate(scores_of(runs))
            records.append(record := finalist.record or replace(runs[0].record, score=None))
            record.rerun_score, record.reruns_failed = result.iqm, result.seeds_failed
            record.is_finalist, finalist.run = True, finalist.run or runs[0].record.name
        chosen = records.index(min(records, key=trials.standing))
        for index, (finalist, record) in enumerate(zip(finalists, records, strict=True)):
            # A start that was only there to be beaten keeps its place from the search.
            record.is_finalist = index < self._search.finalists or index == chosen
            if finalist.record is not None:
                journal.append(self._run.journal_file, record.as_event())
        return finalists[chosen]

    def _confirm(self, chosen: Candidate, seeds: Sequence[int]) -> Winner:
        experiment, is_start = chosen.experiment, chosen is self._start
        assert chosen.run is not None
        export(self._run, chosen.run, experiment)
        schedule = {step: redact_dotted(later) for step, later in experiment.schedule.items()}
        settings = (
            self._searched_in(self._start.experiment),
            self._searched_in(experiment),
            schedule,
        )
        if not seeds:
            return Winner(*settings, [chosen.run], [], None, [])
        sides = rerun(
            self._runner, trials.CONFIRM, [chosen] + [self._start] * (not is_start), seeds
        )
        best, baseline = sides[0], sides[-1]
        comparison = compare_scores(scores_of(best), scores_of(baseline))
        if is_start and len(seeds) >= MIN_SEEDS:
            comparison = replace(comparison, verdict="unchanged")
        winner, its_runs = (self._start, baseline) if comparison.favors_baseline else (chosen, best)
        if its_runs[0].record.score is not None:
            export_best(self._runner, winner.experiment, its_runs)
        runs, baseline_runs = ([entry.record.name for entry in side] for side in (best, baseline))
        warnings = failure_among(best + baseline * (not is_start)) + its_runs[0].warnings
        if is_start and comparison.verdict is None:
            warnings.append("The starting settings were chosen, so both sides are the same runs.")
        return Winner(*settings, runs, baseline_runs, comparison, warnings)

    def _searched_in(self, experiment: Experiment) -> Settings:
        values = {key: setting_of(experiment, key) for key in self._search.space}
        return redact_dotted({key: value for key, value in values.items() if value is not UNSET})
