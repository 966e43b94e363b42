"""Copying what one trial reports into its run's folder, as it arrives."""

import errno
import traceback
from typing import Any

from rollyard.config.places import cluster_address
from rollyard.config.schema import Experiment
from rollyard.config.secrets import known_secrets, scrub
from rollyard.core.errors import RollyardError, StoreError
from rollyard.core.records import Summary, TrialReport
from rollyard.core.scores import as_stored, is_poor
from rollyard.policy.loading import is_compact, own_files, read_policy
from rollyard.policy.stored_code import remember_code_of
from rollyard.storage import journal, trials
from rollyard.storage.files import is_full_disk, sync, written_together
from rollyard.storage.provenance import warnings_about_files
from rollyard.storage.run_folder import RunFolder, write_shareable
from rollyard.training.trial import Trial


def failure_report(
    error: BaseException, experiment: Experiment, trial: Trial | None
) -> TrialReport:
    """The last report of a trial that has raised `error`. None is one that could not be built."""
    secrets = known_secrets(experiment.model_dump())
    text = "".join(traceback.format_exception(error))
    return TrialReport(
        events=trial.take_events() if trial else (),
        error=scrub(str(error) if isinstance(error, RollyardError) else text, secrets),
        is_disk_full=is_full_disk(error),
        has_store_failed=isinstance(error, StoreError),
    )


def export_in_full(run: RunFolder, experiment: Experiment) -> None:
    """Make the policy of a run or a sweep that is ending stand on its own."""
    if is_compact(run.policy_dir):
        policy = experiment.task().adopt(read_policy(run.policy_dir))
        with written_together(run.policy_dir, own_files(run.policy_dir)) as folder:
            policy.save(folder)
            remember_code_of(folder)


class Recorder:
    def __init__(self, run: RunFolder, experiment: Experiment) -> None:
        self.run, self.experiment = run, experiment
        self.warnings: list[str] = []  # of a trial that has finished
        self._frontier = journal.Frontier(run.events())
        self.secrets = known_secrets(experiment.model_dump())
        self._waiting_policy: str | None = None
        self._has_ended = self._has_policy = False
        self._tensorboard = None
        if experiment.tensorboard:
            from rollyard.tracking.tensorboard import TensorBoard  # slow to import

            self._tensorboard = TensorBoard(run.path / "tensorboard")
        run.checkpoints.open_for_drafts(is_on_cluster=bool(cluster_address()))

    def record(self, report: TrialReport) -> None:
        if report.is_disk_full:
            raise OSError(errno.ENOSPC, report.error)
        if report.has_store_failed:
            raise StoreError(f"{report.error}\nFix that, and resume the run.")
        self._keep_policy(report)
        events = self._frontier.beyond(journal.scrubbed(list(report.events), self.secrets))
        self.run.append(*events)
        if self._tensorboard is not None:
            self._tensorboard.write(events)
        if report.checkpoint is not None:
            sync(self.run.journal_file)  # a run restored from it does not repeat that curve
            self.run.checkpoints.commit(report.checkpoint, report.is_best_checkpoint)
        if report.summary is not None:
            self._finish(report.summary, None if report.violation else report.score)
        elif report.error is not None:
            self.fail(report.error)

    def fail(self, error: str) -> None:
        self.end(journal.FAILED, outcome=trials.FAILED, error=error)

    def end(self, status: str, **details: Any) -> None:
        if not self._has_ended:
            if self._tensorboard is not None:
                self._tensorboard.close()
            self.run.checkpoints.discard_all_drafts()
            self.run.append({"kind": "end", "status": status, **details})
            self._has_ended = True

    def _finish(self, summary: Summary, value: float | None) -> None:
        """`value` is what it is compared by, or None if it broke a constraint."""
        experiment, events, score = self.experiment, self.run.events(), summary.score
        warnings = [*summary.warnings, *experiment.task().warnings(events)]
        if score is not None:
            self.run.store_episodes(score)
            warnings = score.warnings + warnings
            if is_poor(score):
                warnings += experiment.spec.diagnose(events, experiment)
        self.warnings = warnings + warnings_about_files(self.run)
        result = {
            "env_steps": summary.env_steps,
            "steps_per_second": summary.steps_per_second,
            "policy_env_steps": summary.policy_env_steps,
            "score": {"return_mean": summary.return_mean} if score is None else as_stored(score),
            "stopped_by": summary.stopped_by,
            "warnings": self.warnings,
        }
        if self.run.sweep is None:
            export_in_full(self.run, experiment)
        self.run.checkpoints.keep(latest=1)
        self.end(journal.FINISHED, outcome=trials.FINISHED, result=result, value=value)

    def _keep_policy(self, report: TrialReport) -> None:
        """From the first evaluation on, policy/ holds the best so far, however the run ends.

        A restored run replaces it only after catching up with the last recorded step.
        """
        store = self.run.checkpoints
        if report.policy is not None:
            if self._waiting_policy is not None:
                store.discard_draft(self._waiting_policy)
            self._waiting_policy = report.policy
        has_caught_up = (report.env_steps or 0) >= self._frontier.env_steps
        if self._waiting_policy is None or not (has_caught_up or report.summary):
            return
        with written_together(self.run.policy_dir, own_files(self.run.policy_dir)) as folder:
            store.unpack_draft(self._waiting_policy, folder)
            remember_code_of(folder)
            if not self._has_policy:
                write_shareable(self.experiment, folder)
        store.discard_draft(self._waiting_policy)
        self._waiting_policy, self._has_policy = None, True
