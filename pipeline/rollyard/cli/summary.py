"""What a command says when it is done."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollyard.api.progress import number
from rollyard.tracking.addresses import dashboard_link, is_server

if TYPE_CHECKING:
    from rollyard.policy.onnx_export import Signature
    from rollyard.policy.score import Score
    from rollyard.sweep.launch import TrainResult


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
    return "\n".join(lines + [f"Warning  {text}" for text in warnings])


def of_export(file: Path, inputs: "Signature", outputs: "Signature") -> str:
    lines = [f"Wrote    {file}, which onnxruntime runs as the policy acts"]
    for heading, signature in (("Input", inputs), ("Output", outputs)):
        for name, (dtype, shape) in signature.items():
            lines.append(f"{heading:9}{name}: {dtype} [{', '.join(map(str, ('batch', *shape)))}]")
    return "\n".join(lines)


def of_run(result: "TrainResult") -> str:
    from rollyard.tracking.run_folder import RunFolder

    folder = shlex.quote(str(result.run_dir))
    link = dashboard_link(result.tracking_uri, RunFolder(result.run_dir).mlflow_ids())
    server = [] if is_server(result.tracking_uri) else [f"  rollyard dashboard {folder}"]
    lines = [
        "",
        of_score(result.score, result.warnings),
        f"Trained  {result.env_steps:,} steps at {result.steps_per_second:,.0f} steps/s; "
        f"the best policy was at step {result.policy_env_steps:,}",
        f"Policy   {result.policy_dir}",
        "",
        "Next",
        f"  rollyard evaluate {folder} --video episode.mp4",
        *server,
        f"  {'  then ' if server else ''}open {link}",
    ]
    return "\n".join(lines)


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
        "warnings": result.warnings,
    }
