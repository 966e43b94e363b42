"""The files that a language model's experiment reads, found without importing Transformers."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from rollyard.config.places import local_path
from rollyard.config.rewards import is_template_text
from rollyard.config.schema import Experiment
from rollyard.core.errors import InputError, errors_about
from rollyard.data.language.sources import FOR_SCORING, FOR_TRAINING, Part, parts_of


def parts_by_setting(experiment: Experiment) -> Iterator[tuple[str, list[Part], list[str]]]:
    """Each setting that names a dataset, its parts, and what lies there and is not taken."""
    settings = {
        "dataset": (experiment.dataset, FOR_TRAINING),
        "evaluation.dataset": (experiment.evaluation.dataset, FOR_SCORING),
    }
    for key, (given, splits) in settings.items():
        if given is not None:
            with errors_about(key):
                yield key, *parts_of(given, splits)


def files_of_data(experiment: Experiment) -> list[Path]:
    parts = (part for _, own, _ in parts_by_setting(experiment) for part in own)
    files, template = [file for part in parts for file in part.files], experiment.chat_template
    if template is None or is_template_text(template):
        return files
    return [*files, local_path(template)]


def require_few_enough_rows(experiment: Experiment) -> None:
    """Before the seconds that it takes to open the model."""
    if not (find_spec("datasets") and find_spec("math_verify")):
        raise InputError("A language model needs an extra: pip install 'rollyard[language]'")
    from rollyard.data.language import records  # which needs the extra

    for key, parts, _ in parts_by_setting(experiment):
        with errors_about(key):
            records.require_few_enough_rows(part for part in parts if not part.on_hub)
