"""A language model's rewards."""

import math

import numpy as np
import pytest
import torch
import transformers

from rollyard import InputError, RunError
from rollyard.core.messages import read_text
from rollyard.data.language.layouts import Example
from rollyard.seeds import Episodes
from rollyard.tasks.language import checkable
from rollyard.tasks.language.reward_function import Answer
from rollyard.tasks.language.reward_models import QUESTION
from rollyard.tasks.language.rewards import Rewards
from tests.language import BYTE_CHAT, END, experiment_of, scripted, tiny, tokenizer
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
    assert {text: checkable.final_value(text) for text in numbers} == numbers
    assert not checkable.is_number("12345678901", 12345678902)
    assert checkable.is_number("8 * 9 = 72.0", "8 times 9 #### 72")
    assert [checkable.is_number("3.14", math.pi, within) for within in (0, 0.01)] == [False, True]
    texts = [' {"a": [1]} ', "[]", "7", "[NaN]", "{'a': 1}", "[" * 100_000, "__import__('os')"]
    assert list(map(checkable.is_json, texts)) == [True, True, *[False] * 5]


def rewarded(reward, texts=(" good", " bad"), prompt="my film was"):
    prompt = read_text(prompt, "prompt")
    examples = [Example(f"a.jsonl, line {n}", prompt, columns={"answer": "bad"}) for n in (1, 2)]
    answers = [
        Answer(example, text, (9, END)) for example, text in zip(examples, texts, strict=True)
    ]
    rewards = Rewards(experiment_of("grpo", reward=reward), ["answer"], torch.device("cpu"), {})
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


@pytest.mark.parametrize(
    ("completion", "answer", "is_right"),
    [
        ("9", "4/9", False),
        ("each gets 8/18.", "4/9", True),
        ("0.75", r"\frac{3}{4}", True),
        (r"so it is $\dfrac{3}{4}$.", 0.75, True),
        ("4", r"\frac{3}{4}", False),
        (r"\boxed{-\frac12}, after 3 steps", "-0.5", True),
        ("2 1/4 cups", "2.25", True),
        ("45", "10:45", False),
        ("It leaves at 07:05.", "7:05", True),
        ("8:05", "7:05", False),
        ("on the 12", "2021-03-12", False),
        ("3", r"2\sqrt{3}", False),
        (r"it is \(\sqrt{12}\)", r"2\sqrt{3}", True),
        ("2^10", 1024, True),
        ("it costs -$1,200", "-1200", True),
        (r"$1.5 \times 10^3$", 1500, True),
        ("It is 12 cm^2.", 12, True),
        (r"\boxed{50\%}", "50%", True),
        ("9^{9^{9^{9}}}", 5, False),
        (r"\boxed{4}", "(3, 4)", False),
        (r"\boxed{(3,4)}", "(3, 4)", True),
        ("1", "2x+1", False),
        ("1 + 2x", "2x+1", True),
        (r"\boxed{x=5}", "5", True),
        ("4", r"\sqrt{16}", True),
        ("10000", r"10,\!000", True),
        ("It is...42", "42 km", True),
        ("\N{EN DASH}3", "3", False),
        ("1200", "$1,200.", True),
        ("1/0", "1", False),
        ("1" * 5000, "1", False),
    ],
    ids=lambda value: f"{value!s:.20}",
)
def test_a_number_is_compared_by_its_value(completion, answer, is_right):
    assert checkable.is_number(completion, answer) == is_right


def rewards_of(reward, *completions, **columns):
    """A completion that ends in "..." was cut."""
    example = Example("a.jsonl, line 1", "Which?", columns=columns)
    answers = [Answer(example, text, (9,), not text.endswith("...")) for text in completions]
    rewards = Rewards(experiment_of("grpo", reward=reward), list(columns), torch.device("cpu"), {})
    return rewards(answers, Episodes.TRAINING)


def test_a_check_fails_a_completion_that_was_cut_unless_it_is_told_not_to():
    both = ["number", {"check": "number", "must_finish": False}]
    found = rewards_of(both, "41 and 97 are both...", "97", answer=97)
    assert [list(part) for part in found.parts.values()] == [[0, 1], [1, 1]]


def minus_the_length(completions):
    return [-len(text) for text in completions]


def test_where_it_must_finish_a_cut_completion_is_below_every_finished_one():
    reward = {"function": f"{__name__}:minus_the_length", "must_finish": True}
    found = rewards_of(reward, "a...", "abcde", "abcdefghijklmn")
    assert found.total.tolist() == [-15, -5, -14]
    assert found.ranked.argmin() == 0
    always_cut = rewards_of(reward, "a...", "b...")
    assert always_cut.beside(found).total.tolist() == [-15, -15]
    checked = rewards_of({"check": "number", "must_finish": True}, "97...", "13", "97", answer=97)
    assert (checked.total.tolist(), checked.ranked.tolist()) == ([0, 0, 1], [-0.1, 0, 1])


def test_a_dotted_column_reaches_into_a_struct():
    gold = {"city": "Lima", "id": 4}
    found = rewards_of({"check": "exact_answer", "column": "gold.city"}, "lima", "4", gold=gold)
    assert found.total.tolist() == [1, 0]
    with pytest.raises(InputError, match=r"gold holds several values.*gold\.city, gold\.id"):
        rewards_of({"check": "exact_answer", "column": "gold"}, "lima", gold=gold)
    for columns in ({"reward_model": {"ground_truth": "12"}}, {"label": "12"}):  # verl, OpenRLHF
        assert rewards_of("number", "12", "13", **columns).total.tolist() == [1, 0]


def as_verl_calls_it(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": extra_info["worth"] * (solution_str == ground_truth), "source": data_source}


def as_openrlhf_calls_it(queries, prompts, labels):
    return [0] * len(queries)


def test_a_function_for_one_completion_is_called_as_verl_does():
    columns = {
        "data_source": "a",
        "reward_model": {"ground_truth": "b"},
        "extra_info": {"worth": 3},
    }
    assert rewards_of(f"{__name__}:as_verl_calls_it", "b", "c", **columns).total.tolist() == [3, 0]
    with pytest.raises(
        InputError, match=r"takes `queries`.* may take prompts, completions.*, label"
    ):
        rewards_of(f"{__name__}:as_openrlhf_calls_it", "b", label="b")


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


THINKING = "<think>\n\n</think>\n\n"


@pytest.mark.parametrize(
    ("prompt_end", "verdict_after"),
    [
        ("", THINKING),
        ("<think>\n", "\n</think>\n\n"),
        ("{% if enable_thinking is false %}" + THINKING + "{% endif %}", ""),
    ],
)
def test_a_thinking_judge_is_read_where_it_answers(prompt_end, verdict_after):
    """It thinks first, and then says yes three times as often as no."""
    chain = {"<|assistant|>": {"<think>": 1}, "\n\n": {"yes": 0.75, "no": 0.25}}
    tags = ("<think>", "</think>", "yes", "no", "\n\n")
    folder = scripted(chain, tags, BYTE_CHAT.replace("{% endif %}", prompt_end + "{% endif %}"))
    judge = {"judge": folder, "principles": "be good"}
    assert rewarded(judge).total == pytest.approx([0.75, 0.75], abs=1e-3)
    rewards = Rewards(experiment_of("grpo", reward=judge), [], torch.device("cpu"), {})
    assert rewards._parts["judge"]._opening == verdict_after


def test_a_judge_that_does_not_answer_yes_or_no_is_refused():
    folder = scripted({"<|assistant|>": {"W": 1}}, ("yes", "no"))
    with pytest.raises(InputError, match="with yes or no with a probability of only"):
        rewarded({"judge": folder, "principles": "be good"})
