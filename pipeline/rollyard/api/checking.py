"""`rollyard check`."""

from rollyard.api.training import with_initial_policy
from rollyard.config.changes import setting_of
from rollyard.config.loading import Resolved
from rollyard.config.search import with_search
from rollyard.config.secrets import known_secrets, scrub
from rollyard.core.records import Plan
from rollyard.environment.checks.survey import Survey, beside_breaches


def check(resolved: Resolved) -> Survey:
    """Survey the env and then, if it can train, run the checks that `train` runs at its start."""
    resolved = resolved if resolved.experiment.search is None else with_search(resolved)
    resolved, initial = with_initial_policy(resolved, resolved.experiment.search is not None)
    experiment = resolved.experiment
    survey = experiment.task().survey() or Survey("", "")
    if survey.can_train and not survey.has_run_checks:
        kind = "train" if experiment.search is None else "tune"
        plan = Plan(kind, initial.spaces if initial else [], "init_from:", is_thorough=True)
        checked = experiment.task().check(plan)
        survey.notices = beside_breaches(checked.notices) | survey.notices
        survey.chosen = {
            key: value
            for key in experiment.undecided
            if (value := setting_of(checked.experiment, key)) != setting_of(experiment, key)
        }
    survey.notices = {text: text for text in resolved.notices} | survey.notices
    for breach in survey.breaches:
        breach.text = scrub(breach.text, known_secrets(experiment.model_dump()))
    return survey
