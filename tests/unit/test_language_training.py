"""Whole trials of tiny language models: learning, resuming, exporting and sweeping."""

import contextlib
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import rollyard
from rollyard import InputError, load_policy
from rollyard.algorithms.language.learner import UpdateStep
from rollyard.algorithms.language.objectives import Sample
from rollyard.algorithms.language.online import SampledBatch
from rollyard.config.changes import changed
from rollyard.nn.language.packing import Tokens
from rollyard.reports.report import Report
from rollyard.storage.journal import series
from rollyard.storage.run_folder import RunFolder
from rollyard.tasks.language.completions import hacking_warning
from rollyard.training.recorder import Recorder
from rollyard.training.trial import Trial
from tests.language import (
    END,
    OPENINGS,
    ROWS,
    SAYS_GOOD,
    experiment_of,
    flat,
    greedy_by_transformers,
    tiny,
    tokenizer,
    train,
    trainer_of,
    written,
)
from tests.trials import checked, events_in, go_on, reports_of, scratch_run

STEPS = {"ppo": 640, "grpo": 640, "rloo": 640, "ilql": 1280}
GUIDE = Path(__file__).parents[2] / "docs/language-evaluation.md"


def curves(events):
    points = [event for event in events if event["kind"] == "metrics"]
    return [(e["step"], {k: v for k, v in e["values"].items() if "speed" not in k}) for e in points]


@pytest.mark.parametrize("algorithm", ROWS)
def test_it_beats_the_starting_model_and_its_folder_is_the_policy_that_was_scored(algorithm):
    result, _ = train(algorithm, steps=STEPS.get(algorithm, 128))
    score, folder = result.score, result.policy_dir
    assert score.lead_over_baseline_ci95[0] > 0
    assert score.return_ci95[0] < score.return_mean <= score.return_ci95[1]
    assert result.env_steps == STEPS.get(algorithm, 128)
    if algorithm == "ilql":  # half of what it imitates is that
        assert score.table["completion"].str.contains("bad").mean() < 0.1
    again = rollyard.evaluate(result)
    assert (again.return_mean, again.baseline_return_mean) == pytest.approx(
        (score.return_mean, score.baseline_return_mean), abs=1e-4
    )
    assert not (folder / "trained.safetensors").exists()
    policy, prompts = load_policy(result), ["my film was", "one"]
    if algorithm == "reward_model":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        own = transformers.AutoTokenizer.from_pretrained(folder)
        logits = model(
            **own([f"{p} good" for p in prompts], return_tensors="pt", padding=True)
        ).logits
        assert policy.score(prompts, [" good"] * 2) == pytest.approx(
            logits[:, 0].tolist(), abs=1e-4
        )
    else:
        assert policy.generate(prompts, sample=False) == greedy_by_transformers(folder, prompts)
    logged = {name for _, point in curves(result._folder.events()) for name in point}
    trained = {name for name in logged if re.fullmatch(r"(train|update)/\w+", name)}
    assert trained <= set(re.findall(r"`(\w+/\w+)`", GUIDE.read_text()))


@pytest.mark.parametrize(
    ("algorithm", "params", "settings"),
    [
        ("ppo", {"kl_target": 0.1, "lr_schedule": "linear"}, {}),
        ("grpo", {"epochs": 2, "lora_rank": 0, "lr": 1e-4}, {}),
        ("ilql", {}, {}),
        ("dpo", {}, {"steps": 128}),
        ("reward_model", {}, {"rows": ROWS["grpo"], "reward": "tests.rewards:by_ids"}),
    ],
)
def test_a_resumed_trial_has_the_very_same_curve(algorithm, params, settings):
    experiment, store = experiment_of(algorithm, params, **settings), scratch_run().checkpoints
    whole = curves(events_in(reports_of(Trial(experiment, scratch_run().checkpoints))))
    with contextlib.closing(Trial(experiment, store)) as first:
        while not (report := first.advance()).checkpoint:
            pass
    store.commit(report.checkpoint)
    later = curves(events_in(reports_of(Trial(experiment, store, attempt=2))))
    assert later[0][0] == experiment.steps // 2 + 16
    assert later == whole[-len(later) :]


def weights_after(algorithm, params, model=None):
    """Adam's first moment after one step is the gradient, up to a factor."""
    with contextlib.closing(trainer_of(algorithm, params, model)) as trainer:
        trainer.train_until(32)
        state = trainer.learners.tell("state")
    return flat({name: value for name, value in state.items() if name.startswith("exp_avg/")})


@pytest.mark.parametrize("algorithm", ["sft", "reward_model", "ipo", "ppo", "grpo", "ilql"])
def test_accumulation_and_checkpointing_change_no_gradient(algorithm):
    small, model = {"lr": 1e-4}, tiny("opt")  # whose blocks hold their own dropout
    plain = weights_after(algorithm, small, model)
    saving = small | {"micro_batch_tokens": 24, "gradient_checkpointing": True}
    assert np.linalg.norm(weights_after(algorithm, saving, model) - plain) < 0.01 * np.linalg.norm(
        plain
    )


def test_checkpointing_computes_a_block_again():
    trainer, passes = trainer_of("sft", {"gradient_checkpointing": True}), []
    block = trainer.learners._learner._model.module.transformer.h[0]
    block.ln_1.register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    trainer.train_until(16)
    assert sum(passes) == 2


def test_mixed_precision_gives_nearly_the_same_gradient():
    plain, mixed = (
        weights_after("dpo", {"lr": 1e-4, "mixed_precision": on}) for on in (False, True)
    )
    assert 0 < np.linalg.norm(mixed - plain) < 0.3 * np.linalg.norm(plain)


@pytest.mark.parametrize(("architecture", "rank"), [("gpt2", 0), ("llama", 4), ("t5", 0)])
def test_top_layers_train_alone_and_the_reference_reuses_the_trunk(architecture, rank):
    trainer = trainer_of("ppo", {"top_layers": 1, "lora_rank": rank}, tiny(architecture))
    learner, calls = trainer.learners._learner, []
    trainer.train_until(32)
    assert {re.search(r"\.(\d)\.", name)[1] for name in trainer.export_policy().weights} == {"2"}
    for layer in learner._reference.module.modules():
        if "Attention" in type(layer).__name__ and hasattr(layer, "layer_idx"):
            layer.register_forward_hook(lambda layer, *_: calls.append(layer.layer_idx))
    rows = [Tokens((9, 10), (11, 12)), Tokens((13,), (END,))]
    passed = learner.measure(
        [[Sample(row, 1)] for row in rows], UpdateStep(computes_reference=True)
    )
    assert set(calls) == {2}
    for each, expected in zip(passed, learner._start.log_probs(rows), strict=True):
        np.testing.assert_allclose(each.reference[0], expected, atol=1e-5)
        assert np.abs(each.log_probs[0] - expected).max() > 1e-3


@pytest.mark.parametrize("algorithm", ["sft", "ppo"])
def test_an_encoder_decoder_learns(algorithm):
    result, _ = train(algorithm, model=tiny("t5"), steps=STEPS.get(algorithm, 128))
    assert result.score.lead_over_baseline_ci95[0] > 0
    plain = greedy_by_transformers(result.policy_dir, OPENINGS[:2])
    assert load_policy(result).generate(OPENINGS[:2], sample=False) == plain
    with pytest.raises(InputError, match=r"dpo does not train\. These do: ppo, sft"):
        checked(experiment_of("dpo", model=tiny("t5")))


def test_the_whole_recipe_goes_from_run_to_run(tmp_path):
    """The reference of PPO is the fine-tuned model, and not the one that lies under its adapter."""
    mixed = [{"prompt": p, "completion": c} for p in OPENINGS for c in (" good good", " bad")]
    tuned, _ = train("sft", rows=mixed, steps=512, storage=str(tmp_path))
    scorer, _ = train("reward_model", model=str(tuned.run_dir), steps=128)
    rewards = [str(scorer.run_dir), {"function": SAYS_GOOD, "weight": 0}]
    result, notices = train("ppo", {"lr": 0.003}, str(tmp_path / "sft"), reward=rewards, steps=320)
    assert f"model: it starts from {tuned.policy_dir}." in notices
    assert series(result._folder.events(), "train/kl")[0][1] == pytest.approx(0, abs=1e-5)
    language = result.score.language
    assert language.policy["reward/says_good"] > language.start["reward/says_good"] + 0.1
    assert language.start["unfinished"] < 0.5  # it has learned to stop


def test_a_run_trains_longer_and_refuses_a_starting_model_that_has_changed(tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    result, _ = train("sft", model=str(model))
    run = result._folder
    longer = go_on(run, changed(run.experiment(), {"steps": 128}, ""))
    assert longer.eval_return_mean > result.eval_return_mean
    assert rollyard.evaluate(longer).return_mean == pytest.approx(longer.eval_return_mean, abs=1e-4)
    shutil.copy(Path(tiny(seed=1), "model.safetensors"), model)
    with pytest.raises(InputError, match="not those that this run started from"):
        go_on(run, changed(run.experiment(), {"steps": 256}, ""))
    assert len(load_policy(result).generate(["my"] * 3)) == 3


def test_rows_that_are_removed_before_a_resume_bring_no_trained_prompt_into_the_score():
    result, _ = train("sft", evaluation={"episodes": 6})
    run, held_out = result._folder, set(result.score.table["prompt"])
    removed = sorted(held_out)[:3]
    kept = written(row for row in ROWS["sft"] if row["prompt"] not in removed)
    shutil.copy(kept, run.experiment().dataset)
    longer = go_on(run, changed(run.experiment(), {"steps": 128}, ""))
    assert longer.policy_env_steps == 128
    assert set(longer.score.table["prompt"]) == held_out - set(removed)


def test_an_unfinished_run_opens_after_its_project_has_moved(tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "old/model")
    experiment = experiment_of("sft", model=str(model), storage=str(tmp_path / "old/runs"))
    run = RunFolder.create(experiment, "")
    recorder = Recorder(run, experiment)
    with contextlib.closing(Trial(experiment, run.checkpoints)) as trial:
        while not run.policy_dir.is_dir():
            recorder.record(trial.advance())
    expected = load_policy(run.path).generate(OPENINGS[:3], sample=False)
    moved = (tmp_path / "old").rename(tmp_path / "new") / run.path.relative_to(tmp_path / "old")
    load_policy(moved).save(tmp_path / "whole")
    assert greedy_by_transformers(tmp_path / "whole", OPENINGS[:3]) == expected


@pytest.mark.parametrize(("algorithm", "rank"), [("ilql", 4), ("reward_model", 4), ("sft", 0)])
def test_training_and_exporting_leave_the_starting_model_as_it_was(algorithm, rank, tmp_path):
    trainer = trainer_of(algorithm, {"lora_rank": rank})
    start = trainer.learners._learner._start.module
    before = flat(start.state_dict())
    trainer.train_until(32)
    trainer.export_policy().save(tmp_path)
    np.testing.assert_array_equal(flat(start.state_dict()), before)


def test_a_judge_makes_pairs_that_are_called_model_labelled():
    judge = {"judge": tiny("llama", max_position_embeddings=256), "principles": "be good"}
    result, notices = train("dpo", rows=ROWS["grpo"], reward=judge, steps=32)
    assert any(text.endswith("and are model-labelled.") for text in notices)
    assert result.score.language.is_model_labelled
    assert (result.score.table["chosen"] != result.score.table["rejected"]).all()


def test_pairs_are_the_best_and_the_worst_by_the_reward():
    trainer = trainer_of("dpo", {"group_size": 16}, rows=ROWS["grpo"], reward=SAYS_GOOD)
    trainer.train_until(48)
    made, (good,) = list(trainer.pairs.values()), tokenizer()(" good").input_ids
    assert 0 < sum(map(bool, made)) < len(made)
    assert all(c.completion.count(good) > r.completion.count(good) for c, r in filter(None, made))


def test_the_reference_of_a_pair_is_computed_once():
    trainer, passes = trainer_of("dpo", {"batch_size": 23}), []
    trainer.train_until(46)
    hook = trainer.learners._learner._start.module.register_forward_hook(
        lambda *_: passes.append(1)
    )
    cached = trainer.train_until(69).metrics
    assert not passes
    fresh = trainer_of("dpo", {"batch_size": 23})
    fresh.train_until(46)
    fresh.references.clear()
    assert fresh.train_until(69).metrics == pytest.approx(cached, rel=1e-3, abs=1e-5)
    assert passes
    hook.remove()


def test_it_learns_from_the_sampled_ids_though_their_text_would_be_encoded_otherwise():
    seen = []
    rollout, _ = trainer_of("grpo", {"batch_size": 64, "max_new_tokens": 16})._sample()
    for (row,), reward in zip(rollout.rows, rollout.rewards, strict=True):
        assert sum(row.completion) / 100 == reward
        seen.append(
            tuple(tokenizer()(tokenizer().decode(row.completion)).input_ids) == row.completion
        )
    assert not all(seen)


def test_a_masked_completion_leaves_the_denominator_too():
    rows = [Tokens((9,), completion) for completion in ((10, END), (11, 12, 13, 14))]
    trainer = trainer_of("grpo", {"loss": "dapo", "group_size": 2, "mask_unfinished": True})
    zeros = [np.zeros(len(row.targets)) for row in rows]
    rollout = SampledBatch([(row,) for row in rows], zeros, np.array([1.0, 0.0]), [0], zeros)
    assert trainer.learn_from(rollout, UpdateStep())["update/loss"] == pytest.approx(
        -(0.5**0.5), rel=1e-3
    )
    assert "mask_unfinished left out" in trainer.train_until(64).notices["masked"]


def test_groups_with_equal_rewards_are_counted_and_warned_of():
    result, _ = train("grpo", {"kl_coef": 0}, reward="tests.rewards:nothing")
    assert {share for _, share in series(result._folder.events(), "train/equal_groups")} == {1}
    assert result.score.language.policy["kl"] == pytest.approx(0, abs=1e-5)
    behind, equal = result.warnings
    assert behind == "This model is not clearly better than the starting model."
    assert "all the completions had the same reward" in equal


def test_the_kl_coefficient_adapts_towards_its_target():
    def last(target):
        trainer = trainer_of("ppo", {"kl_target": target, "kl_horizon": 16})
        trainer.train_until(96)
        return trainer.train_until(112).metrics["update/kl_coef"]

    assert last(100) == pytest.approx(0.04 * 0.8**6)
    assert last(1e-4) > 0.04


def test_reward_hacking_is_warned_of():
    result, _ = train("grpo", {"max_new_tokens": 12, "kl_coef": 0}, steps=960)
    assert re.search("reward hacking: .*repeated token pairs went from", "".join(result.warnings))
    assert any(event.get("subject") == "hacking" for event in result._folder.events())
    usual = {"length": 10, "repetition": 0.1}
    assert hacking_warning(usual, usual | {"kl": 8}) is None
    assert "grew from 10 to 30" in hacking_warning(usual, usual | {"length": 30})
    assert "reached 25 nats" in hacking_warning(usual, usual | {"kl": 25})


def test_completions_stay_text_in_the_report():
    attack = "<script>alert(1)</script>"
    row = dict.fromkeys(("prompt", "before", "after"), attack)
    page = Report(
        "a", [], completions=[row | {"before_reward": None, "after_reward": 1.0}]
    ).as_html()
    assert page.count("&lt;script&gt;alert(1)") == 3
    assert attack not in page
