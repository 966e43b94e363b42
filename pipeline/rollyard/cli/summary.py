"""What a command says when it is done."""

import shlex
from typing import TYPE_CHECKING, Any

from rollyard.api.progress import number
from rollyard.tracking.addresses import dashboard_link, is_server

if TYPE_CHECKING:
    from rollyard.policy.score import Score
    from rollyard.sweep.launch import TrainResult


def of_score(score: "Score") -> str:
    low, high = score.return_ci95
    lines = [
        f"Score    {number(score.return_mean)}  (95% interval {number(low)} to {number(high)}, "
        f"over {score.episodes} episodes)",
        f"Random   {number(score.random_return_mean)}  (on the same seeds)",
    ]
    if low <= score.random_return_mean:
        lines.append("Warning  This policy is not clearly better than acting at random.")
    if score.episodes_cut:
        lines.append(
            f"Warning  {score.episodes_cut} episodes had not ended and were cut short. "
            "Set max_episode_steps to give the env a time limit."
        )
    return "\n".join(lines)


def of_run(result: "TrainResult") -> str:
    from rollyard.tracking.run_folder import RunFolder

    folder = shlex.quote(str(result.run_dir))
    link = dashboard_link(result.tracking_uri, RunFolder(result.run_dir).mlflow_ids())
    server = [] if is_server(result.tracking_uri) else [f"  rollyard dashboard {folder}"]
    lines = [
        "",
        of_score(result.score),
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
    }
