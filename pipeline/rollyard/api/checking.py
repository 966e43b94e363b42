"""`rollyard check`."""

from rollyard.api.starting import with_initial_policy
from rollyard.environment.source import EnvSource
from rollyard.environment.survey import Survey, beside_breaches, survey
from rollyard.experiment.loading import Resolved
from rollyard.experiment.search import with_search
from rollyard.experiment.secrets import scrub, secrets_in
from rollyard.sweep.preflight import checked, users_code


def check(resolved: Resolved) -> Survey:
    """The env at length and then, if it can train, all that `train` checks before it starts."""
    resolved = resolved if resolved.experiment.search is None else with_search(resolved)
    resolved, initial = with_initial_policy(resolved)
    experiment, source = resolved.experiment, EnvSource.of(resolved.experiment)
    with users_code(experiment):
        found = survey(source)
    if found.can_train:
        ready = checked(experiment, None, "train" if experiment.search is None else "tune", initial)
        found.notices = beside_breaches(ready.notices) | found.notices
    found.notices = {text: text for text in resolved.notices} | found.notices
    for breach in found.breaches:
        breach.text = scrub(breach.text, secrets_in(experiment.model_dump()))
    return found
