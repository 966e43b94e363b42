"""A language model's settings, data and rewards."""

import json
import math
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

from rollyard import InputError, RunError
from rollyard.cli import check_report
from rollyard.config.changes import searched
from rollyard.config.layers import command_line_layer
from rollyard.config.loading import resolve
from rollyard.config.search import with_search
from rollyard.data.texts import Example, read_examples
from rollyard.seeds import Episodes
from rollyard.tasks.language import checkable
from rollyard.tasks.language.dataset import Dataset
from rollyard.tasks.language.reward_function import Answer
from rollyard.tasks.language.reward_models import QUESTION
from rollyard.tasks.language.rewards import Rewards
from rollyard.tasks.language.survey import survey
from tests.language import END, OPENINGS, ROWS, experiment_of, tiny, tokenizer, written
from tests.rewards import LOOPS
from tests.trials import checked

EXAMPLES = Path(__file__).parents[2] / "tuning/language"
USER, GOOD, BAD = (
    {"role": role, "content": text}
    for role, text in (("user", "Hi"), ("assistant", "good"), ("assistant", "bad"))
)
RATED = [
    {"prompt": 'Le café, "noir",\nwas', "completion": " très bon", "reward": 0.5},
    {"prompt": "007", "completion": "", "reward": -2},
]
CSV = 'prompt,completion,reward\n"Le café, ""noir"",\nwas", très bon,0.5\n007,,-2\n'
LINES = "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in RATED)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.JSONL", f"\n{LINES}\n\n".replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.json", LINES.encode("utf-16")),
        ("a.json", json.dumps(RATED, indent=2).encode()),
        ("a.csv", CSV.encode()),
        ("a.csv", f"Exported today\n\n{CSV},,\n".replace("\n", "\r\n").encode("utf-8-sig")),
        (
            "a.csv",
            'Prompt;Completion ;REWARD\n"Le café, ""noir"",\nwas"; très bon;0,5\n007;;-2'.encode(),
        ),
        ("a.parquet", pd.DataFrame(RATED).to_parquet()),
    ],
    ids=range(8),
)
def test_a_file_as_people_save_it_gives_the_same_examples(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    found = read_examples(tmp_path / name, "rewarded")
    assert [(e.prompt, *e.completions, e.reward) for e in found] == [
        tuple(r.values()) for r in RATED
    ]


def test_a_conversation_survives_pandas(tmp_path):
    table = pd.DataFrame([{"prompt": [USER], "completion": [GOOD]}])
    table.to_csv(tmp_path / "a.csv")
    table.to_parquet(tmp_path / "a.parquet")
    for name in ("a.csv", "a.parquet"):
        (example,) = read_examples(tmp_path / name, "demonstrations")
        assert (example.prompt, example.completions) == ([USER], ([GOOD],))


@pytest.mark.parametrize(
    ("form", "row", "expected"),
    [
        ("demonstrations", {"text": "a b"}, ("", ("a b",), True)),
        ("demonstrations", {"messages": [USER, GOOD]}, ([USER], ([GOOD],), True)),
        ("demonstrations", {"prompt": [USER], "completion": "good"}, ([USER], ([GOOD],), False)),
        (
            "pairs",
            {"chosen": "it is bold", "rejected": "it is bad"},
            ("it is", (" bold", " bad"), False),
        ),
        (
            "pairs",
            {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
            ([USER], ([GOOD], [BAD]), False),
        ),
        (
            "pairs",
            {"prompt": "Hi", "chosen": [USER, GOOD], "rejected": [USER, BAD]},
            ([USER], ([GOOD], [BAD]), False),
        ),
        (
            "pairs",
            {"prompt": "Hi", "chosen": [GOOD], "rejected": [BAD]},
            ([USER], ([GOOD], [BAD]), False),
        ),
    ],
)
def test_the_columns_of_trl(form, row, expected):
    (example,) = read_examples(Path(written([row])), form)
    assert (example.prompt, example.completions, example.learns_prompt) == expected


@pytest.mark.parametrize(
    ("form", "name", "content", "message"),
    [
        (
            "prompts",
            "a.jsonl",
            '{"prompt": "a"}\n\n{"prompt": "b}\n',
            "line 3: this row is not valid JSON",
        ),
        (
            "prompts",
            "a.jsonl",
            '{"prompt": "a"}\n{"question": "b"}',
            "line 2: there is no prompt.*question",
        ),
        ("prompts", "a.json", '[\n{"prompt": "a"},\n{"prompt": 4}]', "line 3: prompt must be text"),
        (
            "prompts",
            "a.jsonl",
            '{"prompt": [{"role": "user"}]}',
            "line 1: prompt must be text, or a list",
        ),
        ("prompts", "a.jsonl", '{"prompt": "\\ud83d"}', "line 1: prompt holds half of"),
        ("prompts", "a.jsonl", '"a"', "line 1: expected an object"),
        ("prompts", "a.csv", 'prompt,id\n"a\nb",1\n ,2', "line 4: prompt is empty"),
        ("prompts", "a.csv", "prompt\nHello, you", "line 2: there are 2 cells under 1 names"),
        ("prompts", "a.csv", 'prompt\n"Hello\nmore\n', "line 2: unexpected end of data"),
        ("prompts", "a.csv", "prompt\ncaf\xe9 cr\xe8me", "not in UTF-8"),
        ("prompts", "a.jsonl", "", "has no rows"),
        ("prompts", "a.parquet", "PAR1", "cannot be read"),
        (
            "pairs",
            "a.jsonl",
            '{"chosen": "a", "rejected": "a"}',
            "line 1: chosen and rejected are the same",
        ),
        (
            "rewarded",
            "a.csv",
            "prompt;completion;reward\na;b;1,234",
            "line 2: reward must be a number",
        ),
        (
            "rewarded",
            "a.jsonl",
            '{"prompt": "a", "completion": "b", "reward": NaN}',
            "line 1: reward must",
        ),
    ],
)
def test_a_bad_row_is_named_by_its_file_and_line(form, name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content.encode("latin-1"))
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_examples(tmp_path / name, form)


def keys_of(cases):
    return {case.example.key for case in cases}


def test_the_split_is_by_prompt_and_a_policy_keeps_it():
    rows = [*ROWS["ilql"], {"prompt": "The  FILM was", "completion": "", "reward": 0}]
    dataset = Dataset(experiment_of("ilql", rows=rows))
    parts = list(map(keys_of, (dataset.training, dataset.selection, dataset.report)))
    assert list(map(len, parts)) == [46, 6, 12]
    assert set.union(*parts) == set(OPENINGS)
    assert keys_of(Dataset(experiment_of("ilql", rows=rows, seed=1)).report) != parts[2]
    rows += [{"prompt": f"{prompt} one", "completion": "", "reward": 0} for prompt in OPENINGS]
    later = Dataset(experiment_of("ilql", rows=rows, seed=1), dataset.split)
    assert keys_of(later.report) & set(OPENINGS) == parts[2]


def test_a_prompt_that_is_held_out_is_never_trained_on():
    held_out = written({"prompt": prompt} for prompt in [*OPENINGS[:3], "my", "our"])
    experiment = experiment_of("grpo", evaluation={"dataset": held_out})
    dataset = Dataset(experiment)
    assert len(dataset.report) == 5
    assert keys_of(dataset.training + dataset.selection) == set(OPENINGS[3:])
    assert "The prompts of 3 rows are also in evaluation" in checked(experiment).notices["overlap"]
    other = written({"prompt": prompt} for prompt in [*OPENINGS[5:9], "my", "our"])
    later = Dataset(experiment_of("grpo", evaluation={"dataset": other}), dataset.split)
    assert (keys_of(later.report), later.trained_on) == ({"my", "our"}, 4)


def test_nothing_is_cut_silently_and_a_cut_never_erases_the_completion():
    long = [
        {"prompt": "my" + " film" * 20 + " was", "completion": " good"},
        {"prompt": "my song", "completion": " good" * 20},
    ]
    settings = {"rows": [*ROWS["sft"], *long], "evaluation": {"dataset": written(ROWS["sft"][:2])}}

    def experiment(too_long):
        return experiment_of("sft", {"max_length": 8, "too_long": too_long}, **settings)

    with pytest.raises(
        InputError, match=r"line 6[56]: this is 2\d tokens long, and the limit is 8"
    ):
        checked(experiment("refuse"))
    assert "by 2 rows, such as" in survey(experiment("refuse")).breaches[0].text
    for choice, done, count in (("skip", "left out", 62), ("cut", "cut", 64)):
        assert checked(experiment(choice)).notices["too long"].endswith(f"Such rows are {done}.")
        dataset = Dataset(experiment(choice))
        cases = dataset.training + dataset.selection
        assert len(cases) == count
    cut = [case.rows[0] for case in cases if case.example.place in dataset.too_long]
    assert {tuple(map(tokenizer().decode, row)) for row in cut} == {
        (" film" * 5 + " was", " good<end>"),
        ("my song", " good" * 6),
    }


def test_a_cut_conversation_keeps_its_reply():
    def chat(text):
        return {"messages": [USER | {"content": text}, GOOD | {"content": " good"}]}

    rows = [*map(chat, OPENINGS), chat("my" + " film" * 20)]
    dataset = Dataset(experiment_of("sft", {"max_length": 8, "too_long": "cut"}, rows=rows))
    cases = dataset.training + dataset.selection + dataset.report
    (case,) = (case for case in cases if case.example.place in dataset.too_long)
    kept = "<user> film film film<end><assistant>"
    assert tokenizer().decode(case.prompt) == kept
    assert tokenizer().decode(case.rows[0].completion) == f"{kept.removeprefix('<user>')} good<end>"


def test_a_search_of_the_rank_gives_all_weights_their_own_default_rate():
    usual, own = (
        resolve("m", command_line_layer(["algorithm=sft", "dataset=d", *more])).experiment
        for more in ([], ["params.lr=0.5"])
    )
    rates = [searched(each, {"params.lora_rank": 0}, "").params.lr for each in (usual, own)]
    assert rates == [2e-5, 0.5]


def test_on_a_cluster_an_earlier_run_is_looked_for_where_it_is(tmp_path, monkeypatch):
    (tmp_path / "runs/sft").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as on_a_cluster:
        on_a_cluster.setenv("RAY_ADDRESS", "auto")
        experiment = resolve(
            "runs/sft", command_line_layer(["algorithm=sft", "dataset=d"])
        ).experiment
    assert (experiment.model, experiment.dataset) == (str(tmp_path / "runs/sft"), "$PWD/d")


def test_check_describes_the_data_and_the_starting_model():
    rows = [{"prompt": [{"role": "user", "content": prompt}]} for prompt in OPENINGS]
    found = survey(experiment_of("grpo", rows=rows, reward=["tests.rewards:is_long", "json"]))
    text, details = check_report.as_text(found), check_report.as_json(found)["language"]
    assert details["rows"] == {"training": 46, "selection": 6, "report": 12}
    assert details["tokens"] == {"prompt": {"min": 6, "median": 6, "max": 6}}
    assert details["trained_weights"] == 3 * 4 * (32 + 96 + 32 + 32 + 32 + 128 + 128 + 32)
    assert details["memory_bytes"] > 4 * details["weights"]
    assert 1 <= details["start"]["mean"] == details["start"]["reward/is_long"] <= 4
    assert "<end><assistant>'" in text
    assert text.endswith("ready to train")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("A model=m", "env and model: an experiment has one of these"),
        ("m algorithm=dqn reward=json", "dqn does not train a language model. These do: ppo, sft"),
        ("A evaluation.dataset=d", "evaluation.dataset: this is for a language model"),
        ("m algorithm=grpo dataset=d", "reward: grpo needs one"),
        ("m algorithm=sft", "dataset: sft needs one"),
        (
            "m reward=json dataset=d policy.hidden=[8]",
            r"policy\.hidden: a language model has no use",
        ),
        (
            "m algorithm=sft dataset=d resources.env_runners=1",
            r"env_runners: a language model has no use",
        ),
        (
            "m reward=json dataset=d params.beta=1",
            "It is for dpo, ipo, ilql. The params of ppo are batch",
        ),
        (
            "m algorithm=grpo reward=json dataset=d params.batch_size=12",
            "no whole number of groups",
        ),
        (
            "m algorithm=grpo reward=json dataset=d params.num_generations=4",
            r"Did you mean params\.group_size",
        ),
        ("m dataset=d reward.regex=(", "expected a regular expression"),
        ("m dataset=d reward.judge=j", "the judge's principles"),
        ("m dataset=d reward.regex=a reward.label=b", "label is for a classifier"),
        ("m dataset=d reward.clasifier=a", "The keys of a reward are function"),
        ("m algorithm=sft dataset=d params.shard=true", "Ask for two or more"),
        ("m reward=json dataset=d search.space.algorithm.choice=[ppo,dpo]", "Tune them apart"),
    ],
)
def test_settings_that_cannot_work_are_refused(line, message):
    model, *overrides = line.split()
    with pytest.raises(InputError, match=message):
        with_search(resolve(model, command_line_layer(overrides)))


def test_the_examples_resolve_and_their_data_is_what_its_script_makes():
    assert len([resolve(file) for file in EXAMPLES.glob("*.yaml")]) == 9
    for name, rows in runpy.run_path(EXAMPLES / "make_data.py")["files"]().items():
        stored = (EXAMPLES / f"data/{name}.jsonl").read_text().splitlines()
        assert list(map(json.loads, stored)) == rows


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
