"""Scoring a language model that comes without a run: one on the Hub, or a folder."""

from pathlib import Path
from typing import Any

from rollyard.config.changes import changed
from rollyard.config.layers import Layer
from rollyard.config.loading import resolve
from rollyard.config.rewards import anchored_model, could_be_on_the_hub
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError
from rollyard.core.policy import Policy
from rollyard.storage.run_folder import EXPERIMENT_FILE, RunFolder

_NEW_TOKENS = 512  # where no experiment says how many


def is_plain_model(run: Any, is_for_a_model: bool) -> bool:
    """A name is looked for on the Hub only if the other arguments are for a language model."""
    if callable(run):
        return False
    if (path := Path(run).expanduser()).exists():
        run_files = path / EXPERIMENT_FILE, RunFolder(path.resolve().parent).manifest_file
        return (path / "config.json").is_file() and not any(map(Path.is_file, run_files))
    return is_for_a_model and could_be_on_the_hub(str(run)) and not Path(path.parts[0]).exists()


def experiment_without_file(model: str, overrides: Layer) -> Experiment:
    """The score is the reward where one is given, and otherwise minus the loss."""
    values = dict(overrides.values)
    scored = values.get("evaluation", {}).get("dataset") or values.get("dataset")
    if scored is None:
        raise InputError(
            f"{model} is a model, and no run. Say what to score it on, with --env EXPERIMENT or "
            "with evaluation.dataset=FILE."
        )
    values = {"algorithm": "grpo" if "reward" in values else "sft", "dataset": scored} | values
    if "reward" in values:
        values["params"] = {"max_new_tokens": _NEW_TOKENS} | values.get("params", {})
    return resolve(model, Layer(overrides.source, values)).experiment


def as_policy(model: str, experiment: Experiment) -> tuple[Policy, Experiment]:
    """Also returns the experiment, whose own model is the baseline if it is another."""
    from rollyard.nn.language.loading import Source
    from rollyard.policy.language import LanguagePolicy
    from rollyard.policy.language_origin import Origin, Seen
    from rollyard.tasks.language.models import with_template
    from rollyard.tasks.language.spec import ACCURACY, params_of, spec_of

    name = anchored_model(model, Path.cwd())
    spec, params = spec_of(experiment), params_of(experiment)
    if name != experiment.model:
        experiment = against_its_model(experiment)
    if spec.measure == ACCURACY and not (spec.is_reward_model or experiment.evaluation.baseline):
        raise InputError(
            f"{spec.name} scores what a model has gained over another. Set evaluation.baseline."
        )
    source = with_template(Source(name, None, experiment.trust_remote_code), experiment)
    origin = Origin(name, None, fingerprint="", tuning={}, split={})
    is_sampled = not spec.is_reward_model and experiment.evaluation.actions != "greedy"
    how = spec.is_reward_model, params.max_new_tokens, params.temperature
    seen = Seen.load(source.folder)
    return LanguagePolicy(spec.name, 0, origin, *how, source, None, is_sampled, seen), experiment


def against_its_model(experiment: Experiment) -> Experiment:
    """For a model from elsewhere, the experiment's own is the baseline, unless it names one."""
    baseline = experiment.evaluation.baseline or experiment.model
    return changed(experiment, {"evaluation.baseline": baseline}, "--env")
