"""`rollyard check`."""

from rollyard.environment.source import EnvSource
from rollyard.environment.survey import Survey, beside_breaches, survey
from rollyard.experiment.loading import Resolved
from rollyard.experiment.search import with_search
from rollyard.experiment.secrets import scrub, secrets_in
from rollyard.sweep.preflight import check_searched_arguments, preflight, users_code


def check(resolved: Resolved) -> Survey:
    """The env at length and then, if it can train, all that `train` checks before it starts."""
    resolved = resolved if resolved.experiment.search is None else with_search(resolved)
    experiment, source = resolved.experiment, EnvSource.of(resolved.experiment)
    with users_code(experiment):
        found = survey(source)
    if found.can_train:
        if experiment.search is not None:
            check_searched_arguments(experiment, source)
        found.notices = beside_breaches(preflight(experiment, source).notices) | found.notices
    found.notices = {text: text for text in resolved.notices} | found.notices
    for breach in found.breaches:
        breach.text = scrub(breach.text, secrets_in(experiment.model_dump()))
    return found
