"""`rollyard check`."""

from rollyard.api.starting import with_initial_policy
from rollyard.environment.separate_process import call_apart
from rollyard.environment.source import EnvSource, users_code
from rollyard.environment.survey import Survey, beside_breaches, survey
from rollyard.experiment.loading import Resolved
from rollyard.experiment.schema import Experiment
from rollyard.experiment.search import with_search
from rollyard.experiment.secrets import scrub, secrets_in
from rollyard.policy.score import spaces_of
from rollyard.sweep.preflight import Plan, checked_apart


def check(resolved: Resolved) -> Survey:
    """The env at length and then, if it can train, all that `train` checks before it starts."""
    resolved = resolved if resolved.experiment.search is None else with_search(resolved)
    resolved, initial = with_initial_policy(resolved)
    experiment = resolved.experiment
    found = call_apart(experiment.env, _survey, experiment)
    if found.can_train:
        kind = "train" if experiment.search is None else "tune"
        starts_from = None if initial is None else (spaces_of(initial), "init_from:")
        ready = checked_apart(Plan(experiment, None, kind, starts_from, opens_every_copy=True))
        found.notices = beside_breaches(ready.notices) | found.notices
    found.notices = {text: text for text in resolved.notices} | found.notices
    for breach in found.breaches:
        breach.text = scrub(breach.text, secrets_in(experiment.model_dump()))
    return found


def _survey(experiment: Experiment) -> Survey:
    with users_code(experiment):
        return survey(EnvSource.of(experiment))
