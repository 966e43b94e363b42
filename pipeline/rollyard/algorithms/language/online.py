"""The trainers that learn from the model's own completions: PPO, GRPO and RLOO."""

import abc
from typing import NamedTuple

import numpy as np

from rollyard.algorithms.language import losses
from rollyard.algorithms.language.groups import ModelLearners
from rollyard.algorithms.language.learner import UnitResult, UpdateStep
from rollyard.algorithms.language.objectives import Sample
from rollyard.algorithms.language.trainer import LanguageTrainer, Metrics, mean_of
from rollyard.config.schema import Experiment
from rollyard.nn.language.model import LanguageModel
from rollyard.nn.language.packing import Tokens
from rollyard.seeds import Draws, Episodes, generator
from rollyard.tasks.language.completions import figures_of, samples_of

_MOSTLY_MASKED = 0.9
_SAMPLES_KEPT = 4  # at each point of the curve


class SampledBatch(NamedTuple):
    """The rows hold the very tokens that were sampled. Encoding their text again could differ."""

    rows: list[Tokens]
    log_probs: list[np.ndarray]
    rewards: np.ndarray  # NaN where no reward applies
    kept: np.ndarray  # the indices of the rows that are learned from


class OnlineTrainer(LanguageTrainer):
    saved_attributes: tuple[str, ...] = ("kl_factor",)

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment)
        self.kl_factor = 1.0
        self._runners: ModelLearners | None = None
        if experiment.resources.env_runners:
            from rollyard.algorithms.language.remote import EnvRunners  # imports Ray

            try:
                self._runners = EnvRunners(experiment)
            except BaseException:
                self.close()
                raise

    @abc.abstractmethod
    def learn_from(self, rollout: SampledBatch, step: UpdateStep) -> Metrics:
        """The metrics have "train/kl" if the starting model was asked."""

    def learn(self) -> Metrics:
        params = self.params
        rollout, metrics = self._sample()
        step = UpdateStep(kl_coef=params.kl_coef * self.kl_factor, temperature=params.temperature)
        if len(rollout.kept):
            metrics |= self.learn_from(rollout, step)
        if params.kl_target is not None and "train/kl" in metrics:
            self.kl_factor *= losses.adapted_kl_factor(
                metrics["train/kl"], params.kl_target, params.batch_size, params.kl_horizon
            )
        return metrics | {"update/kl_coef": step.kl_coef}

    def close(self) -> None:
        if self._runners is not None:
            self._runners.close()
        super().close()

    def _sample(self) -> tuple[SampledBatch, Metrics]:
        params, size = self.params, getattr(self.params, "group_size", 1)
        cases = [case for case in self.next_cases(params.batch_size // size) for _ in range(size)]
        run = self.learners.policy()
        if self._runners is not None:
            run = self._runners.policy(self.learners.tell("weights"))
        completions, answers = self.sampler.complete(run, cases, Episodes.TRAINING, self.steps)
        rewarded = self.sampler.rewards(answers, Episodes.TRAINING, self.steps)
        metrics = {f"train/{name}": value for name, value in figures_of(completions).items()}
        metrics |= {f"train/{name}": value for name, value in rewarded.means.items()}
        self.samples = samples_of(answers, rewarded, _SAMPLES_KEPT)
        is_kept = ~np.isnan(rewarded.total)
        if is_kept.any():
            metrics["train/return_mean"] = float(rewarded.total[is_kept].mean())
        if size > 1:
            is_equal = losses.has_equal_rewards(rewarded.ranked.reshape(-1, size))
            metrics["train/equal_groups"] = float(is_equal.mean())
        if params.mask_unfinished:
            is_kept &= np.array([completion.is_finished for completion in completions])
            if metrics["train/unfinished"] >= _MOSTLY_MASKED:
                self.notices["masked"] = (
                    f"mask_unfinished left out {metrics['train/unfinished']:.0%} of a batch. "
                    "Raise params.max_new_tokens, or turn that off."
                )
        rows = [
            Tokens(case.prompt, each.ids) for case, each in zip(cases, completions, strict=True)
        ]
        log_probs = [completion.log_probs for completion in completions]
        metrics["train/entropy"] = -float(np.concatenate(log_probs).mean())
        return SampledBatch(rows, log_probs, rewarded.ranked, np.flatnonzero(is_kept)), metrics

    def update_for_epochs(
        self, samples: list[Sample], step: UpdateStep
    ) -> tuple[list[UnitResult], Metrics]:
        """One step an epoch. The first one's passes, which it returns, serve the later ones."""
        first, metrics = self.update([[sample] for sample in samples], step)
        epochs = [metrics]
        for sample, passed in zip(samples, first, strict=True):
            sample.old_log_probs = passed.log_probs[0]
            sample.reference = passed.reference[0] if passed.reference else None
        for _ in range(1, self.params.epochs):
            later = step._replace(computes_reference=False)
            epochs.append(self.update([[sample] for sample in samples], later)[1])
        return first, mean_of(epochs)


class GRPOTrainer(OnlineTrainer):
    def learn_from(self, rollout: SampledBatch, step: UpdateStep) -> Metrics:
        params, kept = self.params, rollout.kept
        groups = rollout.rewards.reshape(-1, params.group_size)
        advantages = losses.group_advantages(groups, params.loss != "dr_grpo").ravel()
        lengths = np.array([len(rollout.rows[at].completion) for at in kept])
        weights = losses.token_weights(lengths, params.loss, params.max_new_tokens)
        samples = [
            Sample(rollout.rows[at], weight, float(advantages[at]))
            for at, weight in zip(kept, weights, strict=True)
            if advantages[at] or step.kl_coef  # or else its gradient is zero
        ]
        step = step._replace(computes_reference=step.kl_coef > 0)
        passed, metrics = self.update_for_epochs(samples, step)
        return metrics | _kl_of(passed)


class RLOOTrainer(OnlineTrainer):
    """The KL penalty is part of the reward."""

    def learn_from(self, rollout: SampledBatch, step: UpdateStep) -> Metrics:
        rewards, metrics = rollout.rewards, {}
        if step.kl_coef:
            on_start = self.learners.start()
            reference = on_start(LanguageModel.log_probs, rollout.rows, step.temperature)
            both = zip(rollout.log_probs, reference, strict=True)
            kl = np.array([(own - start).sum() for own, start in both], np.float64)
            rewards, metrics["train/kl"] = rewards - step.kl_coef * kl, float(kl.mean())
        groups = rewards.reshape(-1, self.params.group_size)
        advantages = losses.leave_one_out_advantages(groups).ravel()
        samples = [
            Sample(rollout.rows[at], 1 / len(rollout.kept), float(advantages[at]))
            for at in rollout.kept
            if advantages[at]
        ]
        return metrics | self.update_for_epochs(samples, step)[1]


class PPOTrainer(OnlineTrainer):
    saved_attributes = "kl_factor", "is_calibrated"
    is_calibrated = False  # whether the value head has seen a first batch

    def learn_from(self, rollout: SampledBatch, step: UpdateStep) -> Metrics:
        params, samples = self.params, [Sample(rollout.rows[at], 0.0) for at in rollout.kept]
        if not self.is_calibrated:
            self.learners.tell("calibrate", rollout.rows)
            self.is_calibrated = True
        measuring = step._replace(computes_reference=step.kl_coef > 0)
        passed = self.learners.share("measure", [[sample] for sample in samples], measuring)
        advantages = []
        for sample, each, at in zip(samples, passed, rollout.kept, strict=True):
            (log_probs,), (values,) = each.log_probs, each.values
            (reference,) = each.reference or each.log_probs
            rewards = losses.token_rewards(rollout.rewards[at], log_probs - reference, step.kl_coef)
            advantages.append(
                losses.generalized_advantages(rewards, values, params.gamma, params.gae_lambda)
            )
            sample.old_log_probs, sample.returns = log_probs, advantages[-1] + values
        for sample, whitened in zip(samples, losses.whitened(advantages), strict=True):
            sample.advantages = whitened
        rng, updates = generator(self.experiment.seed, Draws.MINIBATCHES, 1, self.steps), []
        for _ in range(params.epochs):
            order = rng.permutation(len(samples))
            for indices in np.array_split(order, -(-len(samples) // params.minibatch_size)):
                minibatch = [samples[index] for index in indices]
                tokens = sum(len(sample.tokens.completion) for sample in minibatch)
                for sample in minibatch:
                    sample.weight = 1 / tokens
                updates.append(self.update([[sample] for sample in minibatch], step)[1])
        return mean_of(updates) | _kl_of(passed)


def _kl_of(passed: list[UnitResult]) -> Metrics:
    sums = [(each.log_probs[0] - each.reference[0]).sum() for each in passed if each.reference]
    return {"train/kl": float(np.mean(sums))} if sums else {}
