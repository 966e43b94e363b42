"""`rollyard import`."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

from rollyard.config import yaml_text
from rollyard.config.changes import changed
from rollyard.config.layers import Layer
from rollyard.config.loading import resolve
from rollyard.config.places import anchored_reference
from rollyard.config.zoo_settings import read_zoo
from rollyard.core.errors import InputError
from rollyard.storage.run_folder import EXPERIMENT_FILE, write_shareable


@dataclass(frozen=True)
class Imported:
    policy_dir: Path | None  # of a model
    experiment: Path
    not_carried_over: list[str]
    vec_normalize: Path | None = None  # the file whose statistics the policy has


def import_file(
    file: Path, env: str, output: Path, statistics: Path | None, algorithm: str | None
) -> Imported:
    output = output.expanduser().resolve()
    if not file.exists() and Path(f"{file}.zip").is_file():  # as `model.save` names it
        file = Path(f"{file}.zip")
    if not file.is_file():
        raise InputError(f"{file} is not a file. Give a model's .zip, or a .yml of RL Zoo's.")
    is_settings = file.suffix.lower() in (".yml", ".yaml")
    if (statistics if is_settings else algorithm) is not None:
        raise InputError(
            "--vec-normalize is for a model and --algorithm for settings. Leave it out."
        )
    if (output / EXPERIMENT_FILE).exists() or (output / "policy.json").exists():
        raise InputError(f"output: {output} holds an experiment or a policy. Name another folder.")
    try:
        if is_settings:
            return Imported(None, output / EXPERIMENT_FILE, _settings(file, env, output, algorithm))
        return _model(file, env, output, statistics)
    except OSError as error:
        raise InputError(f"output: cannot write to {output}: {error.strerror}.") from None


def _settings(file: Path, env: str, output: Path, algorithm: str | None) -> list[str]:
    settings, left = read_zoo(file, env, algorithm)
    settings["env"] = anchored_reference(env, Path.cwd())
    resolve(env, Layer(str(file), settings))  # so that nothing is written that cannot be trained
    output.mkdir(parents=True, exist_ok=True)
    remarks = "".join(f"# Not carried over: {' '.join(line.split())}\n" for line in left)
    (output / EXPERIMENT_FILE).write_text(remarks + yaml_text.dump(settings), encoding="utf-8")
    return left


def _model(file: Path, env: str, output: Path, statistics: Path | None) -> Imported:
    from rollyard.environment.loading import normalizing_wrappers as normalizing
    from rollyard.environment.recipe import users_code
    from rollyard.environment.source import EnvSource
    from rollyard.policy.sb3_models import import_model

    experiment = resolve(env).experiment
    source = replace(EnvSource.of(experiment), keeps_normalizers=True)
    with users_code(experiment), contextlib.closing(source.make()) as made:
        has_wrapper = normalizing.has_normalizer(made)
        plain, normalized = normalizing.without_normalizers(made)
        if has_wrapper and normalizing.OBSERVATIONS in normalized:
            raise InputError(
                f"env: it has NormalizeObservation, whose running statistics are not in {file}. "
                "Give the wrapper those of training, and set its update_running_mean to False."
            )
        policy, taken, left = import_model(file, statistics, source.batch_of(plain))
    if policy._decoder.num_options and not policy.masked:
        # The model acts without masks, so its score must not have their help.
        experiment = changed(experiment, {"action_masks": False}, str(file))
    if not policy._decoder.is_same_under(experiment.policy.huge_bound):
        experiment = changed(experiment, {"policy.huge_bound": policy._decoder.huge_bound}, "env")
    output.mkdir(parents=True, exist_ok=True)
    policy.save(output)
    write_shareable(experiment, output)
    return Imported(output, output / EXPERIMENT_FILE, left, taken)
