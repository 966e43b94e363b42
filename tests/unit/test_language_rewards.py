"""A language model's rewards."""

import math

import numpy as np
import pytest
import torch
import transformers

from rollyard import InputError, RunError
from rollyard.data.texts import Example
from rollyard.seeds import Episodes
from rollyard.tasks.language import checkable
from rollyard.tasks.language.reward_function import Answer
from rollyard.tasks.language.reward_models import QUESTION
from rollyard.tasks.language.rewards import Rewards
from tests.language import END, experiment_of, tiny, tokenizer
from tests.rewards import LOOPS

USER = {"role": "user", "content": "Hi"}


def test_the_checkable_rewards():
    exact = [(" Paris.\n", "paris"), ("b", ["a", "B"]), ("42", 42), ("Paris, I think", "Paris")]
    assert [checkable.is_exact_answer(*each) for each in exact] == [True, True, True, False]
    numbers = {
        "so 1,234.50.": 1234.5,
        "3-5": 5,
        "it is -7": -7,
        "1, 2, 3": 3,
        ".5": 0.5,
        "H2O": None,
        "答案是78": 78,
    }
    assert {text: checkable.last_number(text) for text in numbers} == numbers
    assert not checkable.is_number("12345678901", 12345678902)
    assert checkable.is_number("8 * 9 = 72.0", "8 times 9 #### 72")
    assert [checkable.is_number("3.14", math.pi, within) for within in (0, 0.01)] == [False, True]
    texts = [' {"a": [1]} ', "[]", "7", "[NaN]", "{'a': 1}", "[" * 100_000, "__import__('os')"]
    assert list(map(checkable.is_json, texts)) == [True, True, *[False] * 5]


def rewarded(reward, texts=(" good", " bad"), prompt="my film was"):
    examples = [Example(f"a.jsonl, line {n}", prompt, columns={"answer": "bad"}) for n in (1, 2)]
    answers = [
        Answer(example, text, (9, END)) for example, text in zip(examples, texts, strict=True)
    ]
    rewards = Rewards(experiment_of("grpo", reward=reward), examples, torch.device("cpu"), {})
    return rewards(answers, Episodes.TRAINING, steps=32)


def test_a_weighted_list_is_summed_and_each_part_is_kept_apart():
    function = {"function": "tests.rewards:as_trl_calls_it", "weight": 2}
    watching = {"regex": "o+", "weight": 0, "name": "vowels"}
    found = rewarded([function, "exact_answer", watching], prompt=[USER])
    assert found.total.tolist() == [0, 7]
    means = {"as_trl_calls_it": 3, "exact_answer": 0.5, "vowels": 0.5, "update": 2}
    assert found.means == {f"reward/{name}": mean for name, mean in means.items()}
    np.testing.assert_array_equal(rewarded([function, watching], prompt=[USER]).total, [np.nan, 6])
    assert len(LOOPS) == 1


def test_a_completion_that_was_cut_short_can_be_denied_its_reward():
    example = Example("", "Which is larger?", columns={"answer": 97})
    answers = [Answer(example, "97 is larger than", (9,), False), Answer(example, "97", (9, END))]
    experiment = experiment_of("grpo", reward=["number", {"check": "number", "must_finish": True}])
    found = Rewards(experiment, [example], torch.device("cpu"), {})(answers, Episodes.TRAINING)
    assert {name: list(part) for name, part in found.parts.items()} == {
        "number": [1, 1],
        "number_2": [0, 1],
    }


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda completions: [1 / ("bad" not in c) for c in completions],
            "(?s)failed on {}.*ZeroDivision",
        ),
        (lambda completions: [1, math.nan], "gave nan for {}"),
        (lambda completions: [1, "1"], "gave '1' for {}"),
        (lambda completions: 1.0, "must return a list with a number for each of its 2"),
    ],
)
def test_a_reward_that_fails_names_the_completion(function, message):
    culprit = "the completion ' bad' of the prompt in a.jsonl, line 2"
    with pytest.raises(RunError, match=message.format(culprit)):
        rewarded(function)


def test_a_classifier_rewards_the_label_that_is_named_and_says_when_it_cuts():
    folder = tiny("bert", ("NEGATIVE", "POSITIVE"))
    with pytest.raises(InputError, match=r"set label to the one.*NEGATIVE, POSITIVE"):
        rewarded({"classifier": folder})
    with pytest.raises(InputError, match="has the labels NEGATIVE, POSITIVE"):
        rewarded(folder)
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    logits = plain(tokenizer()(" good", return_tensors="pt").input_ids).logits
    found = rewarded({"classifier": folder, "label": "positive"}, (" good", " bad" * 70))
    assert found.total[0] == pytest.approx(logits.softmax(-1)[0, 1].item(), abs=1e-5)
    assert "reads at most 64 tokens, and was given 70" in next(iter(found.remarks.notices.values()))


def test_a_judge_gives_the_probability_of_yes_over_its_principles():
    folder, principles = tiny("llama", max_position_embeddings=256), ["be good", "be dull"]
    plain, expected = transformers.AutoModelForCausalLM.from_pretrained(folder), []
    words = np.array([tokenizer().decode(token).strip() for token in range(len(tokenizer()))])
    for principle in principles:
        question = QUESTION.format(prompt="my film was", completion="good", principle=principle)
        ids = tokenizer()(f"<user>{question}<end><assistant>", return_tensors="pt").input_ids
        probabilities = plain(ids).logits[0, -1].softmax(0).numpy(force=True)
        yes, no = (probabilities[words == word].sum() for word in ("yes", "no"))
        expected.append(yes / (yes + no))
    found = rewarded({"judge": folder, "principles": principles})
    assert found.total[0] == pytest.approx(np.mean(expected), abs=1e-5)
