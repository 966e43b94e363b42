"""The trainers that learn from the model's own completions or episodes: PPO, GRPO and RLOO."""

import abc
from typing import NamedTuple

import numpy as np

from rollyard.algorithms.language import losses
from rollyard.algorithms.language.groups import ModelLearners
from rollyard.algorithms.language.learner import UnitResult, UpdateStep
from rollyard.algorithms.language.objectives import Sample
from rollyard.algorithms.language.trainer import LanguageTrainer, Metrics, mean_of
from rollyard.config.schema import Experiment
from rollyard.nn.language.packing import Tokens
from rollyard.nn.language.sampling import Completion
from rollyard.seeds import Draws, Episodes, generator
from rollyard.tasks.language.completions import episodes_in, figures_of, samples_of
from rollyard.tasks.language.episode_batches import notices_about
from rollyard.tasks.language.reward_function import Answer
from rollyard.tasks.language.rewards import Rewarded
from rollyard.tasks.language.scoring import total_log_probs
from rollyard.tasks.language.spec import ModelCall

_MOSTLY_MASKED = 0.9
_SAMPLES_KEPT = 4  # at each point of the curve


class SampledBatch(NamedTuple):
    """Each list has an entry for each completion or episode.

    The rows hold the very tokens that were sampled. Encoding their text again could differ. An
    episode has several rows where the chat template rewrites its earlier turns.
    """

    rows: list[tuple[Tokens, ...]]
    log_probs: list[np.ndarray]
    rewards: np.ndarray  # in all, and NaN where no reward applies
    kept: np.ndarray  # the indices of those that are learned from
    step_rewards: list[np.ndarray]  # the env's part, at the last token of each turn

    def samples(self, at: int, weight: float, advantage: float = 0.0) -> list[Sample]:
        return [Sample(row, weight, advantage) for row in self.rows[at]]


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
        """Returns the batch, and the metrics of all that was sampled for it."""
        params, size = self.params, getattr(self.params, "group_size", 1)
        run = self.learners.policy()
        if self._runners is not None:
            run = self._runners.policy(self.learners.tell("weights"))
        completions, answers, rewarded = self._sample_groups(run, size)
        metrics = {f"train/{name}": value for name, value in figures_of(answers).items()}
        metrics |= {f"train/{name}": value for name, value in rewarded.means.items()}
        self.samples = samples_of(answers, rewarded, _SAMPLES_KEPT)
        if episodes := episodes_in(answers):
            self.notices = notices_about(episodes) | self.notices
            self.tools = episodes[0].conversation.tools
        is_kept = ~np.isnan(rewarded.total)
        if is_kept.any():
            metrics["train/return_mean"] = float(rewarded.total[is_kept].mean())
        is_kept &= np.array([bool(answer.ids) for answer in answers])
        if size > 1:
            is_equal = losses.has_equal_rewards(rewarded.ranked.reshape(-1, size))
            metrics["train/equal_groups"] = float(is_equal.mean())
            replaced = np.flatnonzero(is_equal)[: (len(answers) - params.batch_size) // size]
            is_kept.reshape(-1, size)[replaced] = False
        if params.mask_unfinished:
            is_kept &= np.array([answer.is_finished for answer in answers])
            if metrics["train/unfinished"] >= _MOSTLY_MASKED:
                self.notices["masked"] = (
                    f"mask_unfinished left out {metrics['train/unfinished']:.0%} of a batch. "
                    "Raise params.max_new_tokens, or turn that off."
                )
        log_probs = [completion.log_probs for completion in completions]
        if any(map(len, log_probs)):
            metrics["train/entropy"] = -float(np.concatenate(log_probs).mean())
        rows, step_rewards = [each.rows for each in answers], list(map(_step_rewards, answers))
        kept = np.flatnonzero(is_kept)
        return SampledBatch(rows, log_probs, rewarded.ranked, kept, step_rewards), metrics

    def _sample_groups(
        self, run: ModelCall, size: int
    ) -> tuple[list[Completion], list[Answer], Rewarded]:
        """A group that ties teaches nothing, so a new one takes its place, as in DAPO.

        Each completion counts as a step, so none is replaced beyond the budget.
        """
        completions, answers, parts = list[Completion](), list[Answer](), list[Rewarded]()
        missing = self.params.batch_size // size
        while missing:
            cases = [case for case in self.next_cases(missing) for _ in range(size)]
            place = Episodes.TRAINING, self.steps + len(answers)
            new, answered = self.sampler.complete(run, cases, *place, group_size=size)
            completions, answers = completions + new, answers + answered
            parts.append(self.sampler.rewards(answered, *place))
            if len(parts) > getattr(self.params, "resamples", 0):
                break
            tied = losses.has_equal_rewards(parts[-1].ranked.reshape(-1, size)).sum()
            left = max(self.experiment.steps - self.steps - len(answers), 0)
            missing = min(tied, left // size)
        self.batch_steps = len(answers)
        return completions, answers, Rewarded.together(parts)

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
        lengths = np.array([len(rollout.log_probs[at]) for at in kept])
        weights = losses.token_weights(lengths, params.loss, params.max_new_tokens)
        samples = [
            sample
            for at, weight in zip(kept, weights, strict=True)
            if advantages[at] or step.kl_coef  # or else its gradient is zero
            for sample in rollout.samples(at, weight, float(advantages[at]))
        ]
        step = step._replace(computes_reference=step.kl_coef > 0)
        passed, metrics = self.update_for_epochs(samples, step)
        return metrics | _kl_of(passed, len(kept))


class RLOOTrainer(OnlineTrainer):
    """The KL penalty is part of the reward."""

    def learn_from(self, rollout: SampledBatch, step: UpdateStep) -> Metrics:
        rewards, metrics = rollout.rewards, {}
        if step.kl_coef:
            reference = total_log_probs(self.learners.start(), rollout.rows, step.temperature)
            kl = np.array([own.sum(dtype=float) for own in rollout.log_probs]) - reference
            rewards, metrics["train/kl"] = rewards - step.kl_coef * kl, float(kl.mean())
        groups = rewards.reshape(-1, self.params.group_size)
        advantages = losses.leave_one_out_advantages(groups).ravel()
        samples = [
            sample
            for at in rollout.kept
            if advantages[at]
            for sample in rollout.samples(at, 1 / len(rollout.kept), float(advantages[at]))
        ]
        return metrics | self.update_for_epochs(samples, step)[1]


class PPOTrainer(OnlineTrainer):
    """The steps of an episode are the model's own tokens, through all of its turns."""

    saved_attributes = "kl_factor", "is_calibrated"
    is_calibrated = False  # whether the value head has seen a first batch

    def learn_from(self, rollout: SampledBatch, step: UpdateStep) -> Metrics:
        params, episodes = self.params, [rollout.samples(at, 0.0) for at in rollout.kept]
        if not self.is_calibrated:
            self.learners.tell("calibrate", [row for rows in rollout.rows for row in rows])
            self.is_calibrated = True
        samples = [sample for own in episodes for sample in own]
        measuring = step._replace(computes_reference=step.kl_coef > 0)
        passed = self.learners.share("measure", [[sample] for sample in samples], measuring)
        advantages, measured = list[np.ndarray](), iter(passed)
        for own, at in zip(episodes, rollout.kept, strict=True):
            results, rewards = [next(measured) for _ in own], rollout.rewards[at]
            advantages += self._advantages(own, results, rewards, rollout.step_rewards[at], step)
        for sample, whitened in zip(samples, losses.whitened(advantages), strict=True):
            sample.advantages = whitened
        rng, updates = generator(self.experiment.seed, Draws.MINIBATCHES, 1, self.steps), []
        for _ in range(params.epochs):
            order = rng.permutation(len(episodes))
            for indices in np.array_split(order, -(-len(episodes) // params.minibatch_size)):
                minibatch = [sample for index in indices for sample in episodes[index]]
                tokens = sum(len(sample.tokens.targets) for sample in minibatch)
                for sample in minibatch:
                    sample.weight = 1 / tokens
                updates.append(self.update([[sample] for sample in minibatch], step)[1])
        return mean_of(updates) | _kl_of(passed, len(episodes))

    def _advantages(
        self,
        samples: list[Sample],
        passed: list[UnitResult],
        total: float,
        of_steps: np.ndarray,
        step: UpdateStep,
    ) -> list[np.ndarray]:
        """For each row of one episode. It also gives each its returns and its probabilities."""
        columns = [
            (each.log_probs[0], (each.reference or each.log_probs)[0], *(each.values or ()))
            for each in passed
        ]
        log_probs, reference, values = map(np.concatenate, zip(*columns, strict=True))
        rewards = losses.token_rewards(total, of_steps, log_probs - reference, step.kl_coef)
        gamma, gae_lambda = self.params.gamma, self.params.gae_lambda
        advantages = losses.generalized_advantages(rewards, values, gamma, gae_lambda)
        by_row = np.split(advantages, np.cumsum([len(own) for own, *_ in columns])[:-1])
        for sample, (own, _, row_values), row in zip(samples, columns, by_row, strict=True):
            sample.old_log_probs, sample.returns = own, row + row_values
        return by_row


def _step_rewards(answer: Answer) -> np.ndarray:
    rewards, turns = np.zeros(len(answer.ids)), answer.episode.turns if answer.episode else []
    ends = np.cumsum([len(turn.completion.ids) for turn in turns], dtype=int) - 1
    rewards[ends] = [turn.reward for turn in turns]
    return rewards


def _kl_of(passed: list[UnitResult], episodes: int) -> Metrics:
    sums = [(each.log_probs[0] - each.reference[0]).sum() for each in passed if each.reference]
    return {"train/kl": float(np.sum(sums)) / episodes} if sums else {}
