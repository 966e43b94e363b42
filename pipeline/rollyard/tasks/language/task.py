"""The task of a language model. Importing Transformers takes seconds, so it waits until needed."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle

from rollyard.config.changes import changed
from rollyard.config.objects import reference_for
from rollyard.config.schema import Experiment
from rollyard.config.secrets import known_secrets
from rollyard.core.errors import InputError
from rollyard.core.interfaces import Task
from rollyard.core.policy import Policy
from rollyard.core.records import Checked, Evaluation, Plan, Progress
from rollyard.core.scores import Score
from rollyard.environment.checks.survey import Survey
from rollyard.environment.loading.separate_process import call_in_new_process
from rollyard.environment.recipe import users_code
from rollyard.seeds import Episodes
from rollyard.storage.journal import Event, series
from rollyard.tasks.language.files import files_of_data, require_few_enough_rows
from rollyard.tasks.language.spec import REWARD, ModelCall, spec_of

if TYPE_CHECKING:
    from rollyard.policy.language import LanguagePolicy
    from rollyard.policy.language_origin import Seen
    from rollyard.tasks.env.recording import Recording
    from rollyard.tasks.language.dataset import LanguageDataset
    from rollyard.tasks.language.scoring import CaseOutcomes, LanguageScorer

_MOSTLY_EQUAL = 0.9


class LanguageTask(Task):
    def __init__(self, experiment: Experiment, factory: Any = None) -> None:
        super().__init__(experiment, factory)
        self._scorer: LanguageScorer | None = None
        self._start_outcome: CaseOutcomes | None = None  # on the prompts of the periodic evaluation
        self._notices: dict[str, str] = {}

    def check(self, plan: Plan) -> Checked:
        require_few_enough_rows(self.experiment)
        arguments = self.experiment, plan, self.factory
        if plan.is_debugged:
            return _check(*arguments)
        return call_in_new_process(self._name, _check, *arguments)

    def data_files(self) -> list[Path]:
        return files_of_data(self.experiment)

    def survey(self) -> Survey:
        require_few_enough_rows(self.experiment)
        return call_in_new_process(self._name, _survey, self.experiment)

    def evaluate(self, policy: Policy, training_return: float | None = None) -> Evaluation:
        from rollyard.tasks.language.completions import hacking_warning

        scorer = self._opened(policy := self.adopt(policy))
        is_greedy = not policy.sampled
        with self._running(policy, scorer) as (run, start):
            outcome = scorer.outcome(run, start, Episodes.SELECTION, is_greedy)
            if self._start_outcome is None:
                self._start_outcome = scorer.outcome(start, start, Episodes.SELECTION, is_greedy)
        before = float(self._start_outcome.beside(outcome).means.mean())
        outcome = outcome.beside(self._start_outcome)
        means = outcome.means
        self._notices |= scorer.notices
        has_risen = self.experiment.spec.measure == REWARD and means.mean() > before
        if has_risen and (text := hacking_warning(self._start_outcome.figures, outcome.figures)):
            self._notices["hacking"] = text
        metrics = {f"eval/{name}": value for name, value in outcome.figures.items()}
        metrics["eval/baseline_return_mean"] = before
        # Among policies that so few prompts cannot tell apart, the one that trained longer is kept.
        margin = float(means.std()) / math.sqrt(len(means))
        return Evaluation(policy, float(means.mean()), metrics, margin=margin)

    def adopt(self, policy: Policy) -> "LanguagePolicy":
        from rollyard.policy.language import LanguagePolicy
        from rollyard.tasks.language.models import without_template

        if not isinstance(policy, LanguagePolicy):
            raise InputError(
                f"This experiment is for a language model, and the policy is {policy.kind}."
            )
        if policy.weights is None:
            return policy.opened(self.experiment.trust_remote_code)
        template = policy.origin.chat_template
        source = replace(without_template(self.experiment), chat_template=template)
        return replace(policy, source=source, origin=replace(policy.origin, model=source.name))

    def quick_score(self, policy: Policy) -> Evaluation:
        """A score on the selection prompts, so that a search never sees the held-out ones."""
        policy = self.adopt(policy)
        scorer = self._opened(policy)
        with self._running(policy, scorer) as (run, start):
            outcome = scorer.outcome(run, start, Episodes.RECORDING, not policy.sampled)
        return Evaluation(policy, float(outcome.means.mean()))

    def score(self, policy: Policy) -> Score:
        """In float32, as the model is exported, except on a GPU that may have no room for that."""
        from rollyard.policy.language_origin import Seen
        from rollyard.tasks.language import models
        from rollyard.tasks.language.scoring import LanguageScorer

        policy = self.adopt(policy)
        if not (experiment := self.experiment).resources.gpus:
            experiment = changed(experiment, {"params.mixed_precision": False}, "the score")
        if (baseline := models.baseline_of(experiment)) is None:
            scorer = LanguageScorer(experiment, _dataset_for(experiment, policy))
            with self._running(policy, scorer) as (run, start):
                return scorer.score(run, start, not policy.sampled)
        dataset = _dataset_for(experiment, policy, Seen.load(baseline.source.folder))
        has_own_tokens = models.has_other_tokens(experiment, baseline, policy.tokenizer)
        scorer = LanguageScorer(experiment, dataset, baseline if has_own_tokens else None)
        with self._running(policy, scorer, needs_start=False) as (run, _):
            rival = models.run_here(models.opened_in_trial(experiment, baseline))
            return scorer.score(run, rival, not policy.sampled)

    def score_stored(self, policy: Policy, video: Path | None = None) -> Score:
        if video is not None:
            self.record_video(policy, video)
        task = self._in_this_process()
        with users_code(task.experiment):
            return task.score(policy)

    def record(
        self, policy: Policy, episodes: int, folder: Path, sample: bool | None
    ) -> "Recording":
        """On the rows of training, and on seeds that serve nothing else."""
        from rollyard.tasks.language import recording
        from rollyard.tasks.language.completions import CompletionSampler

        if self.experiment.spec.measure != REWARD:
            raise InputError(
                f"A run of {self.experiment.algorithm} has no env and no reward to record with. "
                "Name an experiment that has, with --env."
            )
        file, task = recording.new_file_in(folder), self._in_this_process()
        experiment, policy = task.experiment, task.adopt(policy).with_sampling(sample)
        scorer, purpose = task._opened(policy), Episodes.RECORDING
        sampler = CompletionSampler(experiment, scorer.dataset)
        cases = [case for _, case in itertools.islice(scorer.dataset.training_cases(), episodes)]
        with users_code(experiment), task._running(policy, scorer, needs_start=False) as (run, _):
            _, answers = sampler.complete(run, cases, purpose, is_greedy=not policy.sampled)
            rewards = sampler.rewards(answers, purpose).total
        secrets = known_secrets(experiment.model_dump())
        return recording.write_transcripts(file, answers, rewards, secrets)

    def notices(self, progress: Progress) -> dict[str, str]:
        return self._notices

    def warnings(self, events: list[Event]) -> list[str]:
        shares = [share for _, share in series(events, "train/equal_groups")]
        if not shares or min(shares) < _MOSTLY_EQUAL:
            return []
        return [
            "In nearly every group all the completions had the same reward, so there was little to "
            "learn from. Raise params.group_size, give partial credit, or begin with sft."
        ]

    def _in_this_process(self) -> "LanguageTask":
        import torch

        from rollyard.tasks.language.models import with_runs_as_folders

        gpus = self.experiment.resources.gpus if torch.cuda.is_available() else 0
        here: dict[str, Any] = {"resources.learners": 0, "resources.gpus": gpus}
        here["params.shard"] = False
        if self.factory is not None:
            here["env"] = reference_for(cloudpickle.dumps(self.factory), "env")
        return LanguageTask(with_runs_as_folders(changed(self.experiment, here, "the score")))

    @property
    def _name(self) -> str:
        return str(self.experiment.env or self.experiment.model)

    def _opened(self, policy: "LanguagePolicy") -> "LanguageScorer":
        from rollyard.tasks.language.scoring import LanguageScorer

        if self._scorer is None:
            self._scorer = LanguageScorer(self.experiment, _dataset_for(self.experiment, policy))
        return self._scorer

    @contextlib.contextmanager
    def _running(
        self, policy: "LanguagePolicy", scorer: "LanguageScorer", needs_start: bool = True
    ) -> Iterator[tuple[ModelCall, ModelCall]]:
        """The policy and the starting model. Where there are learners, they have the room.

        A model that no run has trained is its own start.
        """
        from rollyard.nn.language.loading import fingerprint
        from rollyard.nn.language.tokenizer import Tokenizer
        from rollyard.tasks.language import models

        experiment = scorer.experiment
        if experiment.resources.learners:
            assert policy.weights is not None
            with spec_of(experiment).on_learners(experiment, policy.weights) as both:
                yield both
        elif policy.weights is not None:
            start = models.opened_in_trial(experiment, policy.tokenizer)
            yield models.run_here(policy.over(start)), models.run_here(start)
        else:
            start_run = run = models.run_here(policy.on(*models.placement_in_trial(experiment)))
            if needs_start and policy.origin.fingerprint:
                source = models.without_template(experiment)
                start = models.opened_in_trial(experiment, Tokenizer(source))
                policy.origin.require_start(fingerprint(start.module), source.name)
                start_run = models.run_here(start)
            yield run, start_run


def _dataset_for(
    experiment: Experiment, policy: "LanguagePolicy", seen_by_another: "Seen | None" = None
) -> "LanguageDataset":
    from rollyard.tasks.language.seeded import cases_of
    from rollyard.tasks.language.split import Split

    split = Split.from_json(policy.origin.split) if policy.origin.split else None
    seen = policy.seen | seen_by_another if seen_by_another else policy.seen
    return cases_of(experiment, split, seen, policy.tokenizer)


def _check(experiment: Experiment, plan: Plan, factory: Any) -> Checked:
    """An env that no file defines is named by a pickle, as it will be in the run's folder."""
    from rollyard.tasks.language.preflight import check_here

    if factory is None:
        return check_here(experiment, plan)
    reference = reference_for(cloudpickle.dumps(factory), "env")
    checked = check_here(experiment.model_copy(update={"env": reference}), plan)
    checked.experiment = checked.experiment.model_copy(update={"env": experiment.env})
    return checked


def _survey(experiment: Experiment) -> Survey:
    from rollyard.tasks.language.survey import survey

    return survey(experiment)
