"""The losses against numbers worked by hand, and against TRL's on the same batch."""

import itertools
import math

import numpy as np
import pytest
import torch

from rollyard.algorithms.language import losses
from rollyard.algorithms.language.learner import UpdateStep
from rollyard.algorithms.language.objectives import Sample
from rollyard.core.conversation import as_given
from rollyard.nn.language.model import LanguageModel, log_probs_at
from rollyard.nn.language.packing import Tokens
from rollyard.reports.statistics import share_interval
from rollyard.seeds import Episodes
from tests.language import OPENINGS, tiny, trainer_of
from tests.rewards import is_long

NAN = math.nan


def test_group_advantages():
    rewards = np.array([[1.0, 2, 3], [0.1, 0.1, 0.1], [4, NAN, 0], [NAN, 5, NAN], [NAN] * 3])
    zeros = [[0, 0, 0]] * 2
    centered = [[-1, 0, 1], [0, 0, 0], [2, 0, -2], *zeros]
    np.testing.assert_array_equal(losses.group_advantages(rewards, False), centered)
    divisors = np.array([[1 + 1e-4], [1], [8**0.5 + 1e-4], [1], [1]])
    np.testing.assert_allclose(losses.group_advantages(rewards, True), centered / divisors)
    left_out = [[1 - 2.5, 2 - 2, 3 - 1.5], [0, 0, 0], [4, 0, -4], *zeros]
    np.testing.assert_allclose(losses.leave_one_out_advantages(rewards), left_out)
    assert losses.has_equal_rewards(rewards).tolist() == [False, True, False, True, True]


@pytest.mark.parametrize(
    ("form", "weights"),
    [("grpo", [1 / 2, 1 / 6]), ("dapo", [1 / 4] * 2), ("dr_grpo", [1 / 10] * 2)],
)
def test_what_a_token_counts_for(form, weights):
    np.testing.assert_allclose(losses.token_weights(np.array([1, 3]), form, 5), weights)


def test_the_reward_of_ppo_is_on_the_last_real_token_and_reaches_the_earlier_ones():
    rewards = losses.token_rewards(2.0, np.zeros(3), np.array([1.0, -1, 3]), kl_coef=0.1)
    np.testing.assert_allclose(rewards, [-0.1, 0.1, 1.7])
    # The errors are -0.1 + 0.9 - 0.5, 0.1 + 1.8 - 1 and 1.7 - 2.
    advantages = losses.generalized_advantages(rewards, np.array([0.5, 1, 2]), 0.9, 0.5)
    np.testing.assert_allclose(advantages, [0.3 + 0.45 * 0.765, 0.9 - 0.45 * 0.3, -0.3])


def test_the_surrogate_and_the_kl():
    log_ratios, advantages = torch.tensor([1.5, 1.5, 0.5, 0.5]).log(), torch.tensor([2, -2, 2, -2])
    found = losses.clipped_surrogate(log_ratios, advantages, 0.2, 0.28)
    assert found.tolist() == pytest.approx([-2.56, 3, -1, 1.6])
    kl = losses.kl_estimate(torch.tensor([0.5, 0.2]).log(), torch.tensor([0.25, 0.2]).log())
    assert kl.tolist() == pytest.approx([0.5 + math.log(2) - 1, 0])
    factors = [losses.adapted_kl_factor(kl, 4, 50, 500) for kl in (40, 4.4, 0)]
    assert factors == pytest.approx([1.02, 1.01, 0.98])


def test_the_losses_of_pairs():
    scores = torch.tensor([3.0, 1, -1, 1])
    softplus = [math.log(1 + math.exp(x)) for x in (-2, 2, -1, 1)]
    assert losses.bradley_terry(scores, 0.5).tolist() == pytest.approx(
        [softplus[0] + 8, softplus[1]]
    )
    assert losses.dpo(scores, 0.5).tolist() == pytest.approx(softplus[2:])
    assert losses.ipo(scores, 0.1).tolist() == pytest.approx([9, 49])


def test_the_targets_of_ilql():
    values, mask = (
        torch.tensor([[1.0, 2, 3], [4, 5, 6]]),
        torch.tensor([[1, 1, 1], [1, 0, 0]]).bool(),
    )
    targets = losses.one_step_targets(torch.tensor([10.0, 20]), values, mask, 0.5)
    assert targets.tolist() == [[1, 1.5, 10], [20, 0, 0]]
    assert losses.expectile_loss(torch.tensor([2.0, -2]), 0.75).tolist() == [3, 1]


def test_the_lean_log_softmax_has_the_gradient_of_the_plain_one():
    torch.manual_seed(0)
    logits, weights = torch.randn(3, 7, requires_grad=True), torch.randn(2, 3)
    sources, targets = torch.tensor([[0, 0, 1], [0, 2, 2]]), torch.tensor([[4, 4, 1], [5, 0, 6]])
    lean, plain = log_probs_at(logits, sources, targets), logits.log_softmax(-1)[sources, targets]
    torch.testing.assert_close(lean, plain)
    torch.testing.assert_close(
        *(torch.autograd.grad((each * weights).sum(), logits) for each in (lean, plain))
    )


def test_a_perfect_share_has_an_interval():
    assert share_interval(1.0, 200) == pytest.approx((0.9812, 1.0), abs=1e-4)
    assert share_interval(0.3, 10) == pytest.approx((0.1078, 0.6032), abs=1e-4)


class Rivals:
    """Our trainer and TRL's, each with the same policy that has moved away from the start."""

    def __init__(self, algorithm, params, rows, folder):
        import transformers

        self.rows, self.start = rows, tiny("llama")
        settings = {"reward": "tests.rewards:is_long"} if algorithm in ("grpo", "rloo") else {}
        params = {"lora_rank": 0, "lr": 1e-30, "max_grad_norm": 1e9, "batch_size": 8} | params
        self.ours = trainer_of(algorithm, params, self.start, rows=rows, **settings)
        torch.manual_seed(1)
        state = self.ours.learners.tell("state")
        self.ours.learners.tell(
            "restore", {k: v + 0.05 * torch.randn_like(v) for k, v in state.items()}
        )
        self.ours.export_policy().save(folder)
        kind = transformers.AutoModelForCausalLM
        if algorithm == "reward_model":
            kind = transformers.AutoModelForSequenceClassification
        self.model = kind.from_pretrained(folder)
        self.settings = {
            "output_dir": str(folder),
            "use_cpu": True,
            "bf16": False,
            "report_to": "none",
        }
        self.settings |= {"gradient_checkpointing": False, "per_device_train_batch_size": 8}

    def theirs(self, kind, config, rows=None, **parts):
        import datasets
        import transformers

        trainer = kind(
            self.model,
            args=config,
            train_dataset=datasets.Dataset.from_list(rows or self.rows),
            processing_class=transformers.AutoTokenizer.from_pretrained(
                self.start, pad_token="<end>"
            ),
            **parts,
        )
        if getattr(trainer, "ref_model", None) is not None:
            start = transformers.AutoModelForCausalLM.from_pretrained(self.start)
            trainer.ref_model.load_state_dict(start.state_dict())
        trainer.current_gradient_accumulation_steps = 1
        return trainer

    def assert_equal(self, metrics, trainer, inputs):
        self.model.train()
        loss = trainer.compute_loss(self.model, inputs)
        loss.backward()
        norm = torch.nn.utils.get_total_norm([each.grad for each in self.model.parameters()])
        assert metrics["update/loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
        assert metrics["update/gradient_norm"] == pytest.approx(norm.item(), rel=1e-4)
        assert norm > 0.01


def as_chat(row):
    roles = {"prompt": "user"}
    return {k: [{"role": roles.get(k, "assistant"), "content": v}] for k, v in row.items()}


@pytest.mark.parametrize(
    ("algorithm", "is_chat"),
    [
        ("sft", False),
        ("sft", True),
        ("dpo", False),
        ("dpo", True),
        ("ipo", False),
        ("reward_model", False),
    ],
)
def test_an_offline_loss_and_its_gradient_are_those_of_trl(algorithm, is_chat, tmp_path):
    import trl

    rows = [
        {"prompt": prompt, "chosen": " good" * (1 + index % 3), "rejected": " bad dull"}
        for index, prompt in enumerate(OPENINGS)
    ]
    if algorithm == "sft":
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    rows = list(map(as_chat, rows)) if is_chat else rows
    both = Rivals(algorithm, {}, rows, tmp_path)
    first = [case.example for _, case in itertools.islice(both.ours.dataset.training_cases(), 8)]
    batch = [{"prompt": as_given(example.prompt)} | example.columns for example in first]
    kind, config = {
        "sft": (trl.SFTTrainer, lambda: trl.SFTConfig(loss_type="nll", **both.settings)),
        "dpo": (trl.DPOTrainer, lambda: trl.DPOConfig(beta=0.1, **both.settings)),
        "ipo": (trl.DPOTrainer, lambda: trl.DPOConfig(beta=0.1, loss_type="ipo", **both.settings)),
        "reward_model": (
            trl.RewardTrainer,
            lambda: trl.RewardConfig(center_rewards_coefficient=0.01, **both.settings),
        ),
    }[algorithm]
    trainer = both.theirs(kind, config(), batch)
    both.assert_equal(
        both.ours.learn(), trainer, trainer.data_collator(list(trainer.train_dataset))
    )


@pytest.mark.parametrize("form", ["grpo", "dapo", "dr_grpo", "rloo"])
def test_an_online_loss_and_its_gradient_are_those_of_trl(form, tmp_path):
    """The old probabilities are far enough from the present ones for some ratios to be clipped."""
    import trl

    params = {"group_size": 4, "temperature": 0.7, "max_new_tokens": 6}
    algorithm = "rloo" if form == "rloo" else "grpo"
    rows = [{"prompt": prompt} for prompt in OPENINGS]
    both = Rivals(algorithm, params | ({} if form == "rloo" else {"loss": form}), rows, tmp_path)
    ours, rng = both.ours, np.random.default_rng(0)
    cases = [case for case in ours.next_cases(2) for _ in range(4)]
    sampled, _ = ours.sampler.complete(ours.learners.policy(), cases, Episodes.TRAINING)
    lengths = np.minimum(rng.integers(1, 7, 8), [len(each.ids) for each in sampled])
    tokens = [
        (case.prompt, each.ids[:length])
        for case, each, length in zip(cases, sampled, lengths, strict=True)
    ]
    old = [
        each.log_probs[:n] + rng.normal(0, 0.2, n) for each, n in zip(sampled, lengths, strict=True)
    ]
    advantages = rng.normal(size=8)
    weights = np.full(8, 1 / 8) if form == "rloo" else losses.token_weights(lengths, form, 6)
    units = [
        [Sample(Tokens(*row), weight, advantage, old_log_probs=before)]
        for row, weight, advantage, before in zip(tokens, weights, advantages, old, strict=True)
    ]
    _, metrics = ours.update(units, UpdateStep(1.0, 0.04, 0.7, computes_reference=form != "rloo"))
    assert 0 < metrics["update/clip_fraction"] < 1

    def padded(rows, side="right"):
        tensors = [torch.tensor(np.array(row)) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_side=side)

    prompts, completions = zip(*tokens, strict=True)
    reference = ours.learners.start()(
        LanguageModel.log_probs, [unit[0].tokens for unit in units], 0.7
    )
    inputs = {
        "prompt_ids": padded(prompts, "left"),
        "prompt_mask": padded([[1] * len(row) for row in prompts], "left"),
        "completion_ids": padded(completions),
        "completion_mask": padded([[1] * len(row) for row in completions]),
        "advantages": torch.tensor(advantages).float(),
        "old_per_token_logps": padded(old).float(),
        "old_logps": padded(old).float().sum(1),
        "ref_per_token_logps": padded(reference),
        "num_items_in_batch": torch.tensor(float(lengths.sum())),
    }
    settings = both.settings | {
        "num_generations": 4,
        "temperature": 0.7,
        "max_completion_length": 6,
    }
    if form == "rloo":
        trainer = both.theirs(trl.RLOOTrainer, trl.RLOOConfig(**settings), reward_funcs=is_long)
    else:
        high = 0.28 if form == "dapo" else 0.2
        config = trl.GRPOConfig(loss_type=form, beta=0.04, epsilon_high=high, **settings)
        trainer = both.theirs(trl.GRPOTrainer, config, reward_funcs=is_long)
    both.assert_equal(metrics, trainer, inputs)
