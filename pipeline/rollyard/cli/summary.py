"""What a command says when it is done."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollyard.experiment.secrets import redact
from rollyard.results.wording import number
from rollyard.tracking.addresses import DEFAULT_PORT, dashboard_link, is_server, sweep_links
from rollyard.tracking.provenance import Provenance, provenance_of
from rollyard.tracking.run_folder import RunFolder
from rollyard.tracking.trials import value_text

if TYPE_CHECKING:
    from rollyard.datasets.recording import Recording
    from rollyard.policy.onnx_export import Signature
    from rollyard.policy.score import Score
    from rollyard.sweep.outcomes import TrainResult

SAMPLED = "sampled from the policy's distribution, and not the most likely ones"


def scored_on(run: RunFolder) -> list[tuple[str, str]]:
    """A label and a text, where a run has used more than one `env_config`."""
    experiment = run.experiment()
    changing = [
        *run.searched_keys(),
        *(key for stage in experiment.schedule.values() for key in stage),
    ]
    is_changing = any(key.startswith("env_config.") for key in changing)
    if not is_changing and experiment.scored_env_config == experiment.env_config:
        return []
    return [
        ("Env", f"scored with env_config {value_text(redact(experiment.scored_env_config)):.300}")
    ]


def of_score(score: "Score", warnings: list[str]) -> str:
    low, high = score.return_ci95
    lines = [
        f"Score    {number(score.return_mean)}  (95% interval {number(low)} to {number(high)}, "
        f"over {score.episodes} episodes)",
        f"Random   {number(score.random_return_mean)}  (on the same seeds)",
    ]
    if score.baseline_return_mean is not None and (lead := score.lead_over_baseline_ci95):
        lines.append(
            f"Baseline {number(score.baseline_return_mean)}  (on the same seeds; the policy's "
            f"lead is {number(lead[0])} to {number(lead[1])})"
        )
    if score.sampled:
        lines.append(f"Actions  {SAMPLED}")
    return "\n".join(lines + [f"Warning  {text}" for text in warnings])


def of_recording(made: "Recording") -> str:
    return (
        f"Wrote    {made.file}\n"
        f"Episodes {made.episodes:,}, of {made.steps:,} steps in all, with a mean return of "
        f"{number(made.return_mean)}\n\nNext\n"
        f"  rollyard train ENV algorithm=bc dataset={shlex.quote(str(made.file.parent))}"
    )


def of_export(file: Path, inputs: "Signature", outputs: "Signature") -> str:
    lines = [f"Wrote    {file}, which onnxruntime runs as the policy acts"]
    for heading, signature in (("Input", inputs), ("Output", outputs)):
        for name, (dtype, shape) in signature.items():
            lines.append(f"{heading:9}{name}: {dtype} [{', '.join(map(str, ('batch', *shape)))}]")
    return "\n".join(lines)


def of_run(result: "TrainResult") -> str:
    lines = [
        "",
        of_score(result.score, result.warnings),
        *(f"{label:8} {text}" for label, text in scored_on(result._folder)),
        f"Trained  {result.env_steps:,} steps at {result.steps_per_second:,.0f} steps/s; "
        f"the best policy was at step {result.policy_env_steps:,}",
        f"Policy   {result.policy_dir}",
        next_steps(result._folder),
    ]
    return "\n".join(lines)


def next_steps(run: RunFolder) -> str:
    folder, links = shlex.quote(str(run.located(run.path))), links_to(run).splitlines()
    lines = ["", "Next", f"  rollyard evaluate {folder}"]
    if (provenance_of(run) or Provenance()).can_render:
        lines[-1] += " --video episode.mp4"
    opening = "  open"
    if not is_server(run.manifest()["tracking_uri"]):
        lines.append(f"  rollyard dashboard {folder}")
        opening = "    then open"
    if len(links) == 1:
        return "\n".join([*lines, f"{opening} {links[0]}"])
    return "\n".join([*lines, opening, *(f"      {link}" for link in links)])


def links_to(run: RunFolder, port: int = DEFAULT_PORT) -> str:
    """Into the dashboard: one for a run, and for a sweep several, each with its label."""
    uri, ids = run.manifest()["tracking_uri"], run.mlflow_ids()
    if ids is None or run.kind == "train":
        return dashboard_link(uri, ids, port)
    return "\n".join(f"{label:14} {link}" for label, link in sweep_links(uri, ids, port).items())


def run_as_json(result: "TrainResult") -> dict[str, Any]:
    return {
        "run_dir": str(result.run_dir),
        "policy_dir": str(result.policy_dir),
        "tracking_uri": result.tracking_uri,
        "mlflow_run_id": result.mlflow_run_id,
        "env_steps": result.env_steps,
        "steps_per_second": result.steps_per_second,
        "eval_return_mean": result.eval_return_mean,
        "eval_return_ci95": result.eval_return_ci95,
        "random_return_mean": result.score.random_return_mean,
        "baseline_return_mean": result.score.baseline_return_mean,
        "lead_over_baseline_ci95": result.score.lead_over_baseline_ci95,
        "sampled": result.score.sampled,
        "warnings": result.warnings,
    }
