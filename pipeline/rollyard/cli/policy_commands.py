"""The commands that use a trained policy."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from rollyard.cli.arguments import (
    AsJson,
    RunName,
    Sample,
    ScoredOverrides,
    Trust,
    answer,
    as_keywords,
    stdout_to_stderr,
)

Seed = Annotated[int | None, typer.Option(min=0, help="[default: the run's]")]
OtherEnv = Annotated[str | None, typer.Option(help="Another env or experiment file.")]


def evaluate(
    run: RunName,
    overrides: ScoredOverrides = None,
    episodes: Annotated[int | None, typer.Option(min=2, help="[default: the run's]")] = None,
    seed: Seed = None,
    video: Annotated[
        Path | None, typer.Option(help="Record one episode: .mp4, .webm, .gif.")
    ] = None,
    env: OtherEnv = None,
    dataset: Annotated[
        str | None, typer.Option(metavar="FILE", help="Estimate the score from these logs.")
    ] = None,
    sample: Sample = None,
    opponent: Annotated[
        str | None, typer.Option(help="Who plays the other sides: random, a rule or a run.")
    ] = None,
    table: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a row for each episode, as CSV.")
    ] = None,
    steps: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a row for each step, as CSV.")
    ] = None,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Score a policy, or with --env or --dataset a rule. It starts no Ray."""
    from rollyard.api import policies
    from rollyard.cli import summary, tables
    from rollyard.config.layers import command_line_layer
    from rollyard.core import scores

    tables.require_csv(table, steps)
    given: dict[str, Any] = {"seed": seed, "env": env, "sample": sample, "opponent": opponent}
    given |= as_keywords(command_line_layer(overrides or [])) | {"trust_remote_code": trust}
    if dataset is not None:
        given["evaluation.dataset"] = dataset
    with stdout_to_stderr():
        score = policies.evaluate(run, episodes=episodes, video=video, **given)
        if table is not None:
            tables.write_episodes(score, table)
        if steps is not None:
            tables.write_csv(policies.trajectories(run, episodes=score.episodes, **given), steps)
    text = summary.score_text(score, score.warnings) + (f"\nVideo    {video}" if video else "")
    answer(text, scores.as_json(score) if as_json else None)


def record(
    run: RunName,
    output: Annotated[Path, typer.Option(metavar="DIR", help="The dataset's folder.")],
    overrides: ScoredOverrides = None,
    episodes: Annotated[int, typer.Option(min=1, metavar="N")] = 100,
    sample: Sample = None,
    seed: Seed = None,
    env: OtherEnv = None,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Write a policy's episodes, for bc, marwil, cql and iql, or a language model's for sft."""
    from rollyard.api import policies
    from rollyard.cli import summary
    from rollyard.config.layers import command_line_layer

    given: dict[str, Any] = {"seed": seed, "env": env, "sample": sample}
    given |= as_keywords(command_line_layer(overrides or [])) | {"trust_remote_code": trust}
    with stdout_to_stderr():
        made = policies.record(run, output=output, episodes=episodes, **given)
    answer(summary.recording_text(made), asdict(made) if as_json else None)


def export(
    run: RunName,
    onnx: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The ONNX file to write.")
    ] = None,
    c: Annotated[
        Path | None, typer.Option("--c", metavar="FILE", help="The C header to write.")
    ] = None,
    adapter: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a language model's PEFT adapter.")
    ] = None,
    model: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a language model, merged.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="Of --model: bfloat16 or float16. [default: float32]")
    ] = None,
    agent: Annotated[
        str | None, typer.Option(help="Whose policy, if the run's agents have several.")
    ] = None,
    sample: Sample = None,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Write a policy for use without Rollyard: as ONNX, C, or a language model or its adapter."""
    from rollyard.api.language_export import export_language_model, require_fitting_options
    from rollyard.api.policies import broken_bounds, load_policy
    from rollyard.cli import summary

    with stdout_to_stderr():
        policy = load_policy(run, trust_remote_code=trust).with_sampling(sample)
    require_fitting_options(
        policy.kind, list(filter(None, (onnx, c))), agent, adapter, model, dtype
    )
    if policy.kind == "language":
        with stdout_to_stderr():
            written = export_language_model(policy, adapter, model, dtype or "float32")
        answer(summary.language_export_text(written), written if as_json else None)
        return
    from rollyard.policy.team import one_policy_of

    policy, warnings = one_policy_of(policy, agent), broken_bounds(run)
    texts, fields = list[str](), dict[str, Any](warnings=warnings)
    with stdout_to_stderr():
        if c is not None:
            from rollyard.policy.c_export import export_c

            fields["c"] = (header := export_c(policy, c, warnings))._asdict()
            texts.append(summary.header_text(c, header))
        if onnx is not None:
            from rollyard.policy.onnx_export import export_onnx

            inputs, outputs = export_onnx(policy, onnx)
            fields |= {"file": str(onnx.resolve()), "inputs": inputs, "outputs": outputs}
            texts.append(summary.export_text(onnx, inputs, outputs))
    texts += [f"Warning  {text}" for text in warnings]
    answer("\n".join(texts), fields if as_json else None)


def serve(
    run: RunName,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="[default: 8000, or any free one]")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    sample: Sample = None,
    log: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Keep each decision there, as a dataset.")
    ] = None,
    explore: Annotated[
        float,
        typer.Option(min=0, max=1, metavar="SHARE", help="With --log: act at random so often."),
    ] = 0.0,
    trust: Trust = False,
) -> None:
    """Answer POST /act with a policy's actions, or OpenAI's API with a language model."""
    from rollyard.api import policies, serving, serving_access
    from rollyard.core.errors import InputError
    from rollyard.policy.policy import require_single_agent
    from rollyard.policy.team import Team

    policy = policies.load_policy(run, trust_remote_code=trust).with_sampling(sample)
    if not (isinstance(policy, Team) or policy.kind in ("language", "logs")):
        require_single_agent(policy, "serve")
    if explore and log is None:
        raise InputError("--explore is of no use unless its results are kept. Add --log FOLDER.")
    with serving_access.listen_on(host, port) as listening:
        player = None
        if log is not None:
            from rollyard.api.serving_log import LoggingPlayer  # imports pyarrow

            player = LoggingPlayer(policy, log.expanduser(), explore)
        address, bound_port = listening.getsockname()[:2]
        name = f"[{host}]" if ":" in host else host or address
        url, token = f"http://{name}:{bound_port}", serving_access.token_for(address)
        if policy.kind == "language":
            from rollyard.api import language_serving

            language_serving.serve(policy, listening, host, token, f"{url}/v1")
            return
        application = serving.application(policy, host, token=token, player=player)
        print(f"{url}/act", flush=True)
        serving.serve(application, listening)


def import_file(
    file: Annotated[
        Path, typer.Argument(help="A Stable-Baselines3 .zip, or a settings .yml of RL Zoo's.")
    ],
    env: Annotated[str, typer.Option(help="The env that it is for.")],
    output: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    vec_normalize: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Or none. [default: the one beside the model that fits]"),
    ] = None,
    algorithm: Annotated[
        str | None, typer.Option(help="That the settings are for. [default: the file's name]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Make a policy of a Stable-Baselines3 model, or an experiment of RL Zoo settings."""
    from rollyard.api import importing
    from rollyard.cli import summary

    with stdout_to_stderr():
        made = importing.import_file(file, env, output, vec_normalize, algorithm)
    answer(summary.import_text(made), asdict(made) if as_json else None)
