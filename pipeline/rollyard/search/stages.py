"""A sweep: search, choose among the best few on new seeds, and confirm the choice on others."""

import math
import shutil
import time
from collections.abc import Sequence
from dataclasses import replace

from rollyard.config.changes import UNSET, Settings, setting_of, trial_at
from rollyard.config.schema import Experiment
from rollyard.config.search import search_of
from rollyard.config.secrets import redact_dotted
from rollyard.config.space import Point
from rollyard.core.errors import InputError
from rollyard.reports.comparison import MIN_SEEDS, estimate
from rollyard.reports.fixed_episodes import comparison_of
from rollyard.search.conclusion import Winner, export, reported_scores
from rollyard.search.executor import Executor, role_in_sweep
from rollyard.search.ledger import Ledger
from rollyard.search.population import Population
from rollyard.search.reruns import (
    Candidate,
    export_best,
    failure_among,
    require_a_score,
    rerun,
    scores_of,
    violations_among,
)
from rollyard.search.searchers import Points
from rollyard.search.stopping import Deadline, Pruning
from rollyard.seeds import Draws, generator
from rollyard.storage import journal, trials
from rollyard.storage.trials import TrialRecord

# A confirming run takes about this many times as long as a trial of the search, since it is scored
# on the plain env and beside a random policy.
_CONFIRMING_COST = 1.5
# An overrun of `search.minutes` up to this factor is not worth a notice.
_TOLERATED = 1.25


class Sweep:
    def __init__(self, executor: Executor) -> None:
        self._experiment, self._run = executor.experiment, executor.run
        self._search, self._space = search_of(self._experiment)
        self._executor = executor
        self._start = Candidate("start", trial_at(self._experiment, {})[0])
        self._leader: TrialRecord | None = None

    def run(self) -> Winner:
        search, seed = self._search, self._experiment.seed
        first = seed + int(generator(seed, Draws.FRESH_SEEDS).integers(1000, 100_000))
        seeds = [(first + n) % 2**31 for n in range(search.finalist_seeds + search.confirm_seeds)]
        finalists = self._finalists(self._explore())
        if not finalists:
            return self._no_winner("No trial met the constraints")
        chosen = self._choose(finalists, seeds[: search.finalist_seeds])
        return self._confirm(chosen, seeds[search.finalist_seeds :])

    def _explore(self) -> list[TrialRecord]:
        experiment, search = self._experiment, self._search
        deadline = self._deadline()

        def on_result(record: TrialRecord) -> None:
            if record.score is not None:
                is_whole = record.status == trials.FINISHED
                share = 1 if is_whole else record.env_steps / experiment.steps
                deadline.note(record.seconds, share)
            self._keep_if_leading(record)

        settings_at = self._shown_at if search.is_population else None
        ledger = Ledger(self._run, trials.SEARCH, self._describe, on_result, settings_at)
        for record in ledger.records.values():
            if record.status == trials.FINISHED:
                deadline.recall(record.seconds)
        if self._is_past_the_search():
            return list(ledger.records.values())
        if ledger.records:
            self._keep_if_leading(min(ledger.records.values(), key=trials.standing))
        self._try_points(ledger, deadline)
        while ledger.must_run_again:
            self._try_points(ledger, deadline)
        if (minutes := deadline.expected_seconds / 60) > _TOLERATED * (search.minutes or minutes):
            self._run.notify(
                f"search.minutes: the later stages are not cut short, so the sweep will take about "
                f"{minutes:.1f} minutes. Fewer finalist_seeds or confirm_seeds would shorten it."
            )
        return list(ledger.records.values())

    def _is_past_the_search(self) -> bool:
        """Whether a later stage had begun before the sweep was resumed."""
        begun = {event["text"] for event in self._run.events() if event["kind"] == "phase"}
        return not begun.isdisjoint((trials.CHOOSE, trials.CONFIRM, "reporting"))

    def _try_points(self, ledger: Ledger, deadline: Deadline) -> None:
        experiment, search, executor = self._experiment, self._search, self._executor

        def is_over() -> bool:
            return not search.is_population and deadline.has_passed

        points = Points(search, self._space, experiment.seed, ledger, is_over)
        if not points.waiting:
            return
        ledger.begin(None if search.minutes else search.trials, executor.actors)
        if search.is_population:
            spacing = experiment.milestone_spacing
            rounds = range(spacing, experiment.steps, spacing)
            role = role_in_sweep(False, rounds, is_population=True)
            population = Population(self._run, experiment, deadline)
            executor.run_population(ledger, points, role, population)
        else:
            pruning = Pruning(self._run, experiment.steps) if search.prune else None
            role = role_in_sweep(False, pruning.rungs if pruning else ())
            executor.run_search(ledger, points, role, pruning)

    def _deadline(self) -> Deadline:
        search = self._search

        def rounds_for(count: int) -> int:
            return math.ceil(count / self._executor.actors)

        rounds = _CONFIRMING_COST * rounds_for(2 * search.confirm_seeds)
        rounds += rounds_for((search.finalists + 1) * search.finalist_seeds)
        if not search.is_population:
            rounds += 1  # the trials in flight
        rerun_stages = [seeds for seeds in (search.finalist_seeds, search.confirm_seeds) if seeds]
        stages = len(rerun_stages) + 1  # and the report
        spent = journal.seconds_spent(self._run.events(), self._run.manifest()["started"])
        return Deadline(search.minutes, time.time() - spent, rounds, stages)

    def _trial_at(self, point: Point) -> tuple[Experiment, Settings]:
        settings = self._space.settings_at(point)
        try:
            return trial_at(self._experiment, settings)
        except InputError:  # the trial will hit the same error and report it
            return self._start.experiment, settings

    def _shown_at(self, point: Point) -> Settings:
        return redact_dotted(self._trial_at(point)[1])

    def _describe(self, name: str, point: Point | None) -> tuple[TrialRecord, Experiment]:
        assert point is not None
        (experiment, settings), number = self._trial_at(point), int(name)
        record = TrialRecord(
            name, trials.SEARCH, experiment.seed, number, redact_dotted(settings), number == 0
        )
        record.lineage = [[0, point]]
        return record, experiment

    def _keep_if_leading(self, record: TrialRecord) -> None:
        """Export the leader, so that a sweep that is cut short leaves its best so far."""
        if record.feasible_score is None:
            if self._leader is not None and self._leader.name == record.name:  # it has failed
                self._leader = None
                self._run.best_file.unlink(missing_ok=True)
        elif self._leader is None or trials.standing(record) < trials.standing(self._leader):
            self._leader = replace(record)
            export(self._run, record.name, self._replayable(record))

    def _replayable(self, record: TrialRecord) -> Experiment:
        """A trial's first settings, and as a schedule what population-based training changed."""
        (_, first), *changes = record.lineage
        experiment, settings = self._trial_at(first)
        schedule = dict(experiment.schedule)
        for step, point in changes:
            new_settings = self._trial_at(point)[1]
            if changed := {k: v for k, v in new_settings.items() if (k, v) not in settings.items()}:
                schedule[step] = changed
            settings = new_settings
        return experiment.model_copy(update={"schedule": schedule})

    def _finalists(self, records: list[TrialRecord]) -> list[Candidate]:
        """The best few that differ, and the starting settings unless they failed."""
        require_a_score(records, "There is no best trial")
        scored = [record for record in trials.ranked(records) if record.feasible_score is not None]
        if not scored:
            return []
        start, finalists = self._start, list[Candidate]()
        for record in [each for each in scored if each.status == trials.FINISHED] or scored:
            if len(finalists) == self._search.finalists and record.trial != 0:
                continue
            candidate = Candidate(record.name, self._replayable(record), record, record.name)
            if all(candidate.experiment != finalist.experiment for finalist in finalists):
                if candidate.experiment == start.experiment:
                    start.record, start.run, candidate = record, record.name, start
                if candidate is start or len(finalists) < self._search.finalists:
                    finalists.append(candidate)
        # In a population, the first trial may have become a copy of another.
        if self._search.is_population and start.record is None:
            finalists.append(start)
        return finalists

    def _choose(self, finalists: list[Candidate], seeds: Sequence[int]) -> Candidate:
        if len(finalists) == 1 or not seeds:
            return finalists[0]
        results = rerun(self._executor, trials.CHOOSE, finalists, seeds)
        records = []
        for finalist, runs in zip(finalists, results, strict=True):
            result = estimate(scores_of(runs))
            records.append(record := finalist.record or replace(runs[0], score=None))
            record.rerun_score, record.reruns_failed = result.iqm, result.seeds_failed
            record.is_finalist, finalist.run = True, finalist.run or runs[0].name
        chosen = records.index(min(records, key=trials.standing))
        for index, (finalist, record) in enumerate(zip(finalists, records, strict=True)):
            # Starting settings that were re-run only as a reference keep their search rank.
            record.is_finalist = index < self._search.finalists or index == chosen
            if finalist.record is not None:
                self._run.append(record.as_event())
        return finalists[chosen]

    def _confirm(self, chosen: Candidate, seeds: Sequence[int]) -> Winner:
        experiment, is_start = chosen.experiment, chosen is self._start
        assert chosen.run is not None
        export(self._run, chosen.run, experiment)
        schedule = {step: redact_dotted(changes) for step, changes in experiment.schedule.items()}
        settings = self._searched_in(self._start), self._searched_in(chosen), schedule
        if not seeds:
            warnings = [
                f"evaluation.{key} was not played: search.confirm_seeds is 0."
                for key in ("baseline", "scenarios", "grid")
                if getattr(experiment.evaluation, key)
            ]
            return Winner(*settings, [chosen.run], [], None, warnings)
        candidates = [chosen] if is_start else [chosen, self._start]
        sides = rerun(self._executor, trials.CONFIRM, candidates, seeds)
        best, baseline = sides[0], sides[-1]
        reported = (
            reported_scores(self._run, [run.name for run in each]) for each in (best, baseline)
        )
        comparison = comparison_of(scores_of(best), scores_of(baseline), *reported)
        if is_start and len(seeds) >= MIN_SEEDS:
            comparison = replace(comparison, verdict="unchanged")
        winner = self._start if comparison.favors_baseline else chosen
        kept_runs = baseline if comparison.favors_baseline else best
        both = best if is_start else best + baseline
        has_failed_everywhere = comparison.best.iqm is None and comparison.baseline.iqm is None
        if has_failed_everywhere and violations_among(both):
            reason = "On new seeds the best settings did not meet the constraints"
            return replace(self._no_winner(reason), warnings=violations_among(both))
        if kept_runs[0].score is not None:
            export_best(self._executor, winner.experiment, kept_runs)
        runs, baseline_runs = ([run.name for run in side] for side in (best, baseline))
        warnings = failure_among(both) + violations_among(both) + kept_runs[0].warnings
        if is_start and comparison.verdict is None:
            warnings.append("The starting settings were chosen, so both sides are the same runs.")
        return Winner(*settings, runs, baseline_runs, comparison, warnings)

    def _no_winner(self, reason: str) -> Winner:
        """Each trial keeps its own policy, but none is offered as the sweep's."""
        self._run.best_file.unlink(missing_ok=True)
        shutil.rmtree(self._run.policy_dir, ignore_errors=True)
        start = self._searched_in(self._start)
        return Winner(start, {}, {}, [], [], None, [], f"{reason}, so there is no winner.")

    def _searched_in(self, candidate: Candidate) -> Settings:
        values = {key: setting_of(candidate.experiment, key) for key in self._search.space}
        return redact_dotted({key: value for key, value in values.items() if value is not UNSET})
