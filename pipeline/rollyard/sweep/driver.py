"""The process that runs Ray and Tune, and writes the journal. Its output is the run's log."""

import os
import signal
import threading
import traceback
from pathlib import Path
from typing import Any

import ray
from ray import tune

from rollyard.cluster.local import local_ray
from rollyard.cluster.resources import bundles, check_gpus, reserved_cpus
from rollyard.errors import InputError
from rollyard.experiment import yaml_text
from rollyard.experiment.loading import to_yaml
from rollyard.experiment.schema import Experiment
from rollyard.experiment.secrets import redact
from rollyard.sweep.diagnosis import diagnose
from rollyard.sweep.selection import POLICY_DIR
from rollyard.sweep.trial import BEST_MARK, Trial
from rollyard.tracking import journal
from rollyard.tracking.run_folder import EXPERIMENT_FILE, RunFolder, write_whole


class Recorder(tune.Callback):
    """Copies what the trial reports into the run's folder as it arrives."""

    def __init__(self, run: RunFolder, experiment: Experiment) -> None:
        self.run = run
        self.ended = False
        self._experiment = experiment
        # Beside the policy, so that it can be evaluated wherever it is copied or uploaded.
        self._shareable_settings = yaml_text.dump(redact(experiment.model_dump())).encode()

    def on_trial_result(self, result: dict[str, Any], **info: Any) -> None:
        journal.append(self.run.journal_file, *result.pop("events"))
        if "summary" in result:
            events = journal.JournalReader(self.run.journal_file).read()
            result["summary"]["warnings"] += diagnose(events, self._experiment)
            self.end(journal.FINISHED, result=result["summary"])

    def on_checkpoint(self, checkpoint: tune.Checkpoint, **info: Any) -> None:
        """From the first checkpoint on, policy/ holds the best so far, however the run ends."""
        best = Path(checkpoint.path, POLICY_DIR)
        files = {
            file.relative_to(best): file.read_bytes() for file in best.rglob("*") if file.is_file()
        }
        for name, content in (files | {Path(EXPERIMENT_FILE): self._shareable_settings}).items():
            (self.run.policy_dir / name).parent.mkdir(parents=True, exist_ok=True)
            write_whole(self.run.policy_dir / name, content)

    def end(self, status: str, **details: Any) -> None:
        if not self.ended:
            self.ended = True
            journal.append(self.run.journal_file, {"kind": "end", "status": status, **details})


def main(run_path: str, launcher_gone: threading.Event) -> int:
    run = RunFolder(Path(run_path))
    experiment = run.experiment()
    recorder = Recorder(run, experiment)

    def interrupt() -> None:
        launcher_gone.wait()
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    threading.Thread(target=interrupt, daemon=True).start()
    resources = experiment.resources
    try:
        with local_ray(reserved_cpus(resources), experiment.runtime_env.env_vars):
            check_gpus(resources, ray.cluster_resources().get("GPU", 0))
            results = _tuner(run, experiment, recorder).fit()
            for error in results.errors:
                recorder.end(journal.FAILED, error=str(getattr(error, "cause", error)))
            recorder.end(journal.KILLED)
    except (KeyboardInterrupt, SystemExit):
        recorder.end(journal.KILLED)
    except InputError as error:
        recorder.end(journal.FAILED, error=str(error), bad_input=True)
    except Exception as error:
        traceback.print_exc()
        recorder.end(journal.FAILED, error=f"{type(error).__name__}: {error}")
    return 0


def _tuner(run: RunFolder, experiment: Experiment, recorder: Recorder) -> tune.Tuner:
    placement = tune.PlacementGroupFactory(bundles(experiment.resources))
    return tune.Tuner(
        tune.with_resources(Trial, placement),
        param_space={"experiment": to_yaml(experiment)},
        tune_config=tune.TuneConfig(trial_dirname_creator=lambda trial: "trial"),
        run_config=tune.RunConfig(
            storage_path=str(run.path),
            name="checkpoints",
            callbacks=[recorder],
            verbose=0,
            checkpoint_config=tune.CheckpointConfig(
                num_to_keep=1, checkpoint_score_attribute=BEST_MARK, checkpoint_at_end=False
            ),
        ),
    )
