"""What the caller gets back, read from the folder of a run or a sweep that has ended."""

import functools
import html
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from rollyard.api.scores import Score, public_score
from rollyard.reports.comparison import Comparison, Estimate
from rollyard.reports.trial_table import trial_rows
from rollyard.storage import journal, trials
from rollyard.storage.run_folder import RunFolder

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class _Stored:
    """Where the storage is an object store, every path is an address in it."""

    run_dir: Path | str
    policy_dir: Path | str | None  # None for a sweep without a winner
    tracking_uri: str
    mlflow_run_id: str
    warnings: list[str]
    notices: list[str]
    _folder: RunFolder = field(repr=False, compare=False)  # on this machine

    def __fspath__(self) -> str:
        """A result can be passed wherever a run's folder can."""
        return str(self.run_dir)

    def _repr_html_(self) -> str | None:
        """A notebook shows the report. In a frame, its styles stay out of the notebook's."""
        if not self._folder.report_file.is_file():
            return None
        page = html.escape(self._folder.report_file.read_text(encoding="utf-8"))
        style = "width: 100%; height: 720px; border: 0"
        return f'<iframe srcdoc="{page}" sandbox style="{style}"></iframe>'


@dataclass(frozen=True)
class TrainResult(_Stored):
    """`score` is the exported policy's; that policy is the one after `policy_env_steps`."""

    env_steps: int
    steps_per_second: float
    policy_env_steps: int
    score: Score
    stopped_by: str | None = None  # what ended training, unless that was `steps`
    report: Path | str | None = None

    @property
    def scenarios(self) -> dict[str, Score]:
        return self.score.scenarios

    @property
    def agent_return_means(self) -> dict[str, float] | None:
        return self.score.agent_return_means

    @property
    def eval_return_mean(self) -> float | None:
        return self.score.return_mean

    @property
    def eval_return_ci95(self) -> tuple[float, float] | None:
        return self.score.return_ci95


@dataclass(frozen=True)
class SeedsResult(_Stored):
    """The policy is that of the seed with the highest score."""

    estimate: Estimate
    runs: list[Path | str]
    report: Path | str
    over_baseline: Comparison | None = None  # these runs against `evaluation.baseline`
    scenarios: dict[str, Score] = field(default_factory=dict)
    agent_return_means: dict[str, float] | None = None  # IQMs over the seeds


@dataclass(frozen=True)
class TuneResult(_Stored):
    """`confirmation` is the result. The scores in `trials` chose it, so they run high."""

    verdict: str
    confirmation: Comparison | None
    best_experiment: Path | str | None
    best_settings: dict[str, Any]
    best_schedule: dict[int, dict[str, Any]]
    trials_failed: int
    report: Path | str
    model_uri: str | None
    over_baseline: Comparison | None = None  # the winner against `evaluation.baseline`
    scenarios: dict[str, Score] = field(default_factory=dict)
    agent_return_means: dict[str, float] | None = None  # IQMs over the seeds

    @functools.cached_property
    def trials(self) -> "pd.DataFrame":
        """One row for each trial of the search, the best first."""
        import pandas as pd

        run = self._folder
        return pd.DataFrame(trial_rows(run.trial_records(), run.searched_keys()))


def result_of(run: RunFolder) -> TrainResult | SeedsResult | TuneResult:
    if run.kind == "train":
        return train_result(run)
    return seeds_result(run) if run.kind == "seeds" else tune_result(run)


def train_result(run: RunFolder) -> TrainResult:
    result = _recorded(run)
    score = run.score()
    result["score"] = score and public_score(score)
    if run.report_file.is_file():
        result["report"] = run.located(run.report_file)
    return TrainResult(**result, **_stored(run))


def seeds_result(run: RunFolder) -> SeedsResult:
    result = _recorded(run)
    return SeedsResult(
        **_stored(run),
        **_over_seeds(run, result),
        estimate=TypeAdapter(Estimate).validate_python(result["estimate"]),
        runs=[run.located(run.trial(name).path) for name in result["runs"]],
    )


def tune_result(run: RunFolder) -> TuneResult:
    result, searched = _recorded(run), trials.ranked(run.trial_records())
    return TuneResult(
        **_stored(run),
        **_over_seeds(run, result),
        verdict=result["verdict"],
        confirmation=_comparison(result["confirmation"]),
        best_experiment=run.located(run.best_file) if result["runs"] else None,
        best_settings=result["settings"],
        best_schedule={int(step): settings for step, settings in result["schedule"].items()},
        trials_failed=sum(record.status == trials.FAILED for record in searched),
        model_uri=run.manifest().get("model_uri"),
    )


def _over_seeds(run: RunFolder, result: dict[str, Any]) -> dict[str, Any]:
    """What a run on several seeds and a sweep both report."""
    return {
        "warnings": result["warnings"],
        "report": run.located(run.report_file),
        "over_baseline": _comparison(result.get("over_baseline")),
        "scenarios": {k: Score.from_json(each) for k, each in result.get("scenarios", {}).items()},
        "agent_return_means": result.get("agent_return_means"),
    }


def _comparison(fields: dict[str, Any] | None) -> Comparison | None:
    return TypeAdapter(Comparison).validate_python(fields) if fields else None


def _recorded(run: RunFolder) -> dict[str, Any]:
    end = run.end()
    assert end is not None
    return dict(end["result"])


def _stored(run: RunFolder) -> dict[str, Any]:
    return {
        "_folder": run,
        "notices": journal.notices_in(run.events()),
        "run_dir": run.located(run.path),
        "policy_dir": run.located(run.policy_dir) if _recorded(run).get("runs") != [] else None,
        "tracking_uri": run.manifest()["tracking_uri"],
        "mlflow_run_id": (run.mlflow_ids() or {}).get("run_id", ""),
    }
