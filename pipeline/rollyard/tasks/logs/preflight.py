"""Trying an experiment on logs, before anything slow is started."""

from dataclasses import replace

from rollyard.config.changes import changed
from rollyard.config.schema import Experiment
from rollyard.core.records import Checked, Plan
from rollyard.data.columns import layout_of_env
from rollyard.environment.spaces.actions import ActionDecoder
from rollyard.environment.spaces.layout import Layout
from rollyard.environment.spaces.observations import ObservationEncoder
from rollyard.environment.spaces.structure import rebuild
from rollyard.policy.rules import Rule
from rollyard.tasks.logs.coverage import leak_notices
from rollyard.tasks.logs.decisions import decisions_of
from rollyard.tasks.logs.defaults import defaults_from
from rollyard.tasks.logs.parts import parts_of, scored_part
from rollyard.tasks.preflight import checking


def check_here(experiment: Experiment, plan: Plan, is_alone_in_process: bool = False) -> Checked:
    with checking(experiment, is_alone_in_process) as (checked, files):
        parts = parts_of(experiment, planned_layout(experiment, plan))
        layout, training = parts.whole.layout, parts.training
        scored, _ = scored_part(experiment, layout, ())
        texts = [*parts.whole.notices, *(f"evaluation.{text}" for text in scored.notices)]
        checked.notices = {text: text for text in texts} | leak_notices(training)
        files.end_of_env()
        if (rule := experiment.evaluation.baseline) is not None:
            decisions_of(Rule(rule), scored, experiment.seed, "evaluation.baseline")
        has_controls = ActionDecoder(layout.spaces[1]).num_continuous > 0
        chosen = defaults_from(training.steps, has_controls, experiment)
        experiment = changed(experiment, chosen, "the logs")
        checked.experiment = experiment.model_copy(update={"undecided": []})
        used, checked.sources = files.result()
    checked.provenance = replace(used, spaces=[layout.describe()], env_files=list(used.data))
    return checked


def planned_layout(experiment: Experiment, plan: Plan) -> Layout | None:
    """That of the policy which the run goes on from, if there is one."""
    if len(plan.spaces) < 2:
        return Layout.from_description(plan.spaces[0]) if plan.spaces else None
    observations, actions = map(rebuild, plan.spaces)
    decoder = ActionDecoder(actions, experiment.policy.huge_bound)
    return layout_of_env(ObservationEncoder(observations), decoder)
