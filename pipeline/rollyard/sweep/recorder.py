"""Copying what one trial reports into its run's folder, as it arrives."""

from typing import Any

from ray import tune

from rollyard.experiment import yaml_text
from rollyard.experiment.schema import Experiment
from rollyard.experiment.secrets import scrub, secrets_in
from rollyard.sweep.diagnosis import diagnose
from rollyard.tracking import journal, trials
from rollyard.tracking.run_folder import EXPERIMENT_FILE, RunFolder, shareable


class Recorder(tune.Callback):
    def __init__(self, run: RunFolder, experiment: Experiment) -> None:
        self.run = run
        self._experiment = experiment
        self._has_ended = self._has_policy = False

    def on_trial_result(self, result: dict[str, Any], **info: Any) -> None:
        """From the first evaluation on, policy/ holds the best so far, however the run ends."""
        if files := dict(result.pop("policy", ())):
            if not self._has_policy:
                # So that it can be evaluated wherever it is copied or uploaded.
                files[EXPERIMENT_FILE] = yaml_text.dump(shareable(self._experiment)).encode()
            self.run.write_policy(files)
            self._has_policy = True
        journal.append(self.run.journal_file, *result.pop("events"))
        if "summary" in result:
            events = journal.JournalReader(self.run.journal_file).read()
            result["summary"]["warnings"] += diagnose(events, self._experiment)
            self.end(journal.FINISHED, outcome=trials.FINISHED, result=result["summary"])
        elif "error" in result:
            self.end(journal.FAILED, outcome=trials.FAILED, error=result["error"])

    def on_trial_error(self, trial: Any, **info: Any) -> None:
        self.end(journal.FAILED, outcome=trials.FAILED, error=self.cause_of_death(trial))

    def cause_of_death(self, trial: Any) -> str:
        if (error := getattr(trial.get_error(), "cause", None)) is None:
            return (
                "The trial's process died. The env or a library may have crashed, or the machine "
                "may have run out of memory."
            )
        return scrub(f"{type(error).__name__}: {error}", secrets_in(self._experiment.model_dump()))

    def end(self, status: str, **details: Any) -> None:
        if not self._has_ended:
            self._has_ended = True
            journal.append(self.run.journal_file, {"kind": "end", "status": status, **details})
