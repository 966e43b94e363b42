"""Copying what one trial reports into its run's folder, as it arrives."""

import errno
from typing import Any

from ray import tune

from rollyard.experiment import yaml_text
from rollyard.experiment.schema import Experiment
from rollyard.experiment.secrets import scrub, secrets_in
from rollyard.policy.score import Score
from rollyard.sweep.diagnosis import diagnose
from rollyard.tracking import journal, trials
from rollyard.tracking.files import sync
from rollyard.tracking.provenance import warnings_about_files
from rollyard.tracking.run_folder import EXPERIMENT_FILE, RunFolder, shareable


class Recorder(tune.Callback):
    def __init__(self, run: RunFolder, experiment: Experiment) -> None:
        self.run = run
        self._experiment = experiment
        self._frontier = journal.Frontier(run.events())
        self._unwritten_policy: dict[str, bytes] = {}
        self._has_ended = self._has_policy = False

    def on_trial_result(self, result: dict[str, Any], **info: Any) -> None:
        if result.get("disk_full"):
            raise OSError(errno.ENOSPC, result["error"])
        self._keep_policy(dict(result.pop("policy", ())), result)
        journal.append(self.run.journal_file, *self._frontier.beyond(result.pop("events")))
        if checkpoint := result.pop("checkpoint", None):
            sync(self.run.journal_file)  # a run restored from it does not repeat that curve
            self.run.checkpoints.add(checkpoint, result["is_best"])
        if "summary" in result:
            score, warnings = result["summary"]["score"], result["summary"]["warnings"]
            # A search trial has only a mean, with nothing to measure it against.
            is_poor = "random_return_mean" in score and Score.from_json(score)._is_poor
            warnings += diagnose(self.run.events(), self._experiment, is_poor)
            warnings += warnings_about_files(self.run)
            self.run.checkpoints.keep(latest=1)
            self.end(journal.FINISHED, outcome=trials.FINISHED, result=result["summary"])
        elif "error" in result:
            self.end(journal.FAILED, outcome=trials.FAILED, error=result["error"])

    def on_trial_recover(self, trial: Any, **info: Any) -> None:
        journal.append(self.run.journal_file, restart_notice("The trial", trial))

    def on_trial_error(self, trial: Any, **info: Any) -> None:
        self.end(journal.FAILED, outcome=trials.FAILED, error=self.cause_of_death(trial))

    def cause_of_death(self, trial: Any) -> str:
        if (error := getattr(trial.get_pickled_error(), "cause", None)) is None:
            return (
                "The trial's process died. The env or a library may have crashed or hung, or its "
                f"node may have run out of memory or gone. It was restarted {trial.max_failures} "
                "times, which is resources.restarts."
            )
        return scrub(f"{type(error).__name__}: {error}", secrets_in(self._experiment.model_dump()))

    def end(self, status: str, **details: Any) -> None:
        if not self._has_ended:
            journal.append(self.run.journal_file, {"kind": "end", "status": status, **details})
            self._has_ended = True

    def _keep_policy(self, files: dict[str, bytes], result: dict[str, Any]) -> None:
        """From the first evaluation on, policy/ holds the best so far, however the run ends.

        A run that was restored replaces it only once it has got as far as it was.
        """
        files = self._unwritten_policy = files or self._unwritten_policy
        if files and (
            "summary" in result or result.get("env_steps", 0) >= self._frontier.env_steps
        ):
            if not self._has_policy:
                # So that it can be evaluated wherever it is copied or uploaded.
                files[EXPERIMENT_FILE] = yaml_text.dump(shareable(self._experiment)).encode()
            self.run.write_policy(files)
            self._unwritten_policy, self._has_policy = {}, True


def restart_notice(who: str, trial: Any) -> journal.Event:
    return journal.notice(
        f"{who} lost a process, and restarts from its last checkpoint (restart "
        f"{trial.num_failures} of {trial.max_failures})."
    )
