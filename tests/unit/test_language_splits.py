"""Nothing that a model or its chain was trained on is in its score."""

import itertools
import random

import pytest

import rollyard
from rollyard import InputError
from rollyard.core.conversation import as_plain_text
from rollyard.tasks.language.dataset import LanguageDataset
from tests.language import (
    OPENINGS,
    ROWS,
    experiment_of,
    of_bytes,
    said,
    tiny,
    train,
    training_cases,
    written,
)
from tests.trials import checked


def coin_tosses(layout):
    """Each question has four pairs, which agree. Its better answer is a coin toss."""
    rng, rows = random.Random(0), []
    for question in OPENINGS:
        good, bad = rng.sample([" yes", " no"], 2)
        for filler in (" good", " bad", " dull", " one"):
            rows.append(layout(question, filler + good, filler + bad))
    return rows


def whole(question, answer):
    return [said("user", question), said("assistant", answer)]


LAYOUTS = {
    "prompt": lambda q, good, bad: {"prompt": q, "chosen": good, "rejected": bad},
    "no prompt": lambda q, good, bad: {"chosen": q + good, "rejected": q + bad},
    "repeated": lambda q, good, bad: {"prompt": q, "chosen": q + good, "rejected": q + bad},
    "question": lambda q, good, bad: {"question": q, "chosen": good, "rejected": bad},
    "chats": lambda q, good, bad: {"chosen": whole(q, good), "rejected": whole(q, bad)},
    "later turn": lambda q, good, bad: {
        "prompt": [*whole(q, good.split()[0]), said("user", "is")],
        "chosen": [said("assistant", good)],
        "rejected": [said("assistant", bad)],
    },
    "sharegpt": lambda q, good, bad: {
        "conversations": [{"from": "human", "value": q}],
        "chosen": {"from": "gpt", "value": good},
        "rejected": {"from": "gpt", "value": bad},
    },
    "openai": lambda q, good, bad: {
        "input": {"messages": [said("user", q)]},
        "preferred_output": [said("assistant", good)],
        "non_preferred_output": [said("assistant", bad)],
    },
}


def question_of(case):
    return " ".join(as_plain_text(case.example.prompt).split()[:3])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pairs_with_labels_by_coin_toss_score_a_half(layout):
    rows = coin_tosses(LAYOUTS[layout])
    result, _ = train("dpo", {"batch_size": 64, "lr": 0.003}, rows=rows, steps=512)
    assert result.score.return_ci95[0] < 0.5 < result.score.return_ci95[1]
    dataset = LanguageDataset(result._folder.experiment())
    assert not set(map(question_of, dataset.report)) & set(
        map(question_of, training_cases(dataset))
    )


def test_pairs_without_a_prompt_are_told_apart_after_a_long_instruction():
    def layout(question, good, bad):
        start = f"{'Answer with care, and then stop. ' * 9}{question}?"
        return {"chosen": start + good, "rejected": start + bad}

    dataset = LanguageDataset(experiment_of("dpo", model=of_bytes(), rows=coin_tosses(layout)))
    assert len(set(dataset.table.groups.keys)) == len(OPENINGS)


def logs(opening=(), form=lambda messages: {"messages": messages}):
    """One row for each turn of each of 40 chats."""
    rows = []
    for chat in range(40):
        messages = list(opening)
        for turn in range(3):
            messages += whole(f"Chat-{chat}- turn {turn}?", f"Reply {turn}.")
            rows.append(form(list(messages)))
    return rows


def transcript(messages):
    return "".join(f"\n\n{each['role'].title()}: {each['content']}" for each in messages)


def chatml(messages):
    turns = (f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in messages)
    return f"<|im_start|>system\nBe kind.<|im_end|>\n{''.join(turns)}<|im_start|>assistant\n"


RNG, SHOTS = random.Random(0), [whole(f"Example {at}", "Hello!") for at in range(5)]
GREETING = [said("system", "Be kind."), *whole("Hi", "Hello!")]


@pytest.mark.parametrize(
    "rows",
    [
        logs(),
        [*logs(GREETING), {"messages": GREETING}],
        logs(GREETING, lambda messages: {"prompt": messages[:-1], "completion": messages[-1:]}),
        logs(form=lambda messages: {"text": transcript(messages)}),
        logs(form=lambda m: {"prompt": f"{transcript(m[:-1])}\n\nAssistant:", "completion": " A"}),
        logs(form=lambda messages: {"prompt": chatml(messages[:-1]), "completion": "A"}),
        logs(
            form=lambda m: {
                "prompt": transcript(m[:-1]).replace("User", "Caller"),
                "completion": " A",
            }
        ),
        logs(GREETING[1:], lambda m: {"system": f"It is {RNG.random()}.", "messages": m}),
        logs(form=lambda m: {"messages": [*itertools.chain(*RNG.sample(SHOTS, 3)), *m]}),
    ],
    ids=["messages", "greeting", "prompt", "text", "plain", "chatml", "names", "system", "shots"],
)
def test_the_turns_of_a_conversation_are_on_one_side_of_the_split(rows):
    dataset = LanguageDataset(experiment_of("sft", model=of_bytes(), rows=rows))

    def chats_in(cases):
        texts = (as_plain_text(c.example.prompt or c.example.completions[0]) for c in cases)
        return {text.split("-")[1] for text in texts if "Chat-" in text}

    parts = list(map(chats_in, (training_cases(dataset), dataset.selection, dataset.report)))
    assert list(map(len, parts)) == [28, 4, 8]
    assert not any(one & other for one, other in itertools.combinations(parts, 2))
    scored = (dataset.tokenizer.inner.decode(case.rows[0].targets) for case in dataset.report)
    assert not any("Hello!" in text for text in scored)


def test_a_conversation_with_a_turn_in_the_held_out_file_is_not_trained_on():
    rows = logs()
    held_out = {"dataset": written([rows[1], rows[5]])}
    dataset = LanguageDataset(
        experiment_of("sft", model=of_bytes(), rows=rows, evaluation=held_out)
    )
    assert dataset.overlap.nonzero()[0].tolist() == list(range(6))


@pytest.fixture(scope="module")
def parent():
    """It has met the first 40 openings, apart from those of its own score."""
    result, _ = train("sft", rows=ROWS["sft"][:40], steps=32)
    return result, set(OPENINGS[:40]) - set(result.score.table["prompt"])


def test_a_chain_is_scored_on_what_none_of_its_runs_has_met(parent):
    first, met = parent
    chats = [
        {"chosen": whole(p.upper(), " good"), "rejected": whole(p.upper(), " bad")}
        for p in OPENINGS
    ]
    second, _ = train("dpo", model=str(first.run_dir), rows=chats[20:], steps=48, seed=1)
    scored = {prompt.lower() for prompt in second.score.table["prompt"]}
    assert len(scored) == 8
    assert not scored & met
    third, _ = train("grpo", model=str(second.run_dir), steps=16, seed=2)
    unmet = (set(OPENINGS[:20]) - met) | scored
    assert set(third.score.table["prompt"]) <= unmet

    again = rollyard.evaluate(second, evaluation={"dataset": written(chats)})
    assert {prompt.lower() for prompt in again.table["prompt"]} == unmet
    assert any(f"{64 - len(unmet)} prompts that a model here" in text for text in again.warnings)


def test_a_prompt_is_known_again_from_a_whole_text_that_began_with_it():
    rows = [{"text": f"Task {n} is hard. What now? Think."} for n in range(20)]
    first, _ = train("sft", model=of_bytes(), rows=rows, steps=16)
    prompts = [{"prompt": f"Task {n} is hard. What now?"} for n in range(20)]
    dataset = LanguageDataset(
        experiment_of("grpo", model=str(first.policy_dir), rows=prompts, seed=3)
    )
    held_out = {text.removesuffix(" Think.") for text in first.score.table["completion"]}
    assert {case.example.prompt for case in dataset.report} == held_out


def test_a_chat_is_known_again_however_its_turns_are_marked():
    first, _ = train(
        "sft", model=of_bytes(), rows=logs(form=lambda m: {"text": chatml(m)}), steps=96
    )
    held_out = {text.split("-")[1] for text in first.score.table["completion"]}
    pairs = logs(form=lambda m: {"chosen": transcript(m), "rejected": transcript(m) + " No."})
    for algorithm, rows in (("sft", logs()), ("dpo", pairs)):
        dataset = LanguageDataset(
            experiment_of(algorithm, model=str(first.policy_dir), rows=rows, seed=3)
        )
        assert {as_plain_text(c.example.prompt).split("-")[1] for c in dataset.report} == held_out


def test_data_that_the_chain_has_used_up_is_refused(parent):
    first, met = parent
    rows = [{"prompt": prompt} for prompt in sorted(met)]
    with pytest.raises(InputError, match="was trained on nearly all of it"):
        checked(experiment_of("grpo", model=str(first.run_dir), rows=rows))


def test_rows_that_a_short_run_never_reached_stay_free_for_a_score():
    first, _ = train("sft", steps=16)
    score = rollyard.evaluate(first, evaluation={"dataset": written(ROWS["sft"])}, episodes=64)
    assert score.language.prompts == 64 - 16 - 6


def test_what_the_baseline_has_met_is_left_out_too(parent):
    first, met = parent
    scored = {"dataset": written(ROWS["sft"]), "baseline": str(first.run_dir)}
    assert set(rollyard.evaluate(tiny(), evaluation=scored).table["prompt"]) == set(OPENINGS) - met
