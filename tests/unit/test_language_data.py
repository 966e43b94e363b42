"""A language model's settings and data."""

import json
import runpy
from pathlib import Path

import pandas as pd
import pytest

from rollyard import InputError
from rollyard.cli import check_report
from rollyard.config.changes import searched
from rollyard.config.layers import command_line_layer
from rollyard.config.loading import resolve
from rollyard.config.search import with_search
from rollyard.core.conversation import as_given
from rollyard.policy.language_origin import Seen
from rollyard.tasks.language.dataset import LanguageDataset
from rollyard.tasks.language.inspection import Inspection
from rollyard.tasks.language.split import keys_to_remember
from rollyard.tasks.language.survey import survey
from tests.language import (
    OPENINGS,
    ROWS,
    examples_in,
    experiment_of,
    tokenizer,
    training_cases,
    written,
)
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
    found = examples_in(tmp_path / name, "rewarded")
    assert [(e.prompt, *e.completions, e.reward) for e in found] == [
        tuple(r.values()) for r in RATED
    ]


def test_a_conversation_survives_pandas(tmp_path):
    table = pd.DataFrame([{"prompt": [USER], "completion": [GOOD]}])
    table.to_csv(tmp_path / "a.csv")
    table.to_parquet(tmp_path / "a.parquet")
    for name in ("a.csv", "a.parquet"):
        (example,) = examples_in(tmp_path / name, "demonstrations")
        assert [each.messages for each in (example.prompt, *example.completions)] == [
            [USER],
            [GOOD],
        ]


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
    (example,) = examples_in(Path(written([row])), form)
    completions = tuple(map(as_given, example.completions))
    assert (as_given(example.prompt), completions, example.is_whole) == expected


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
            '{"prompt": "a"}\n{"topic": "b"}',
            "line 2: there is no prompt.*topic",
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
        (
            "rewarded",
            "a.csv",
            "prompt;completion;reward\na;b;0,5\nc;d;1.200",
            "line 3: some rewards",
        ),
        ("prompts", "a.parquet", "PAR1", "cannot be read"),
        (
            "pairs",
            "a.jsonl",
            '{"chosen": "a", "rejected": "a"}',
            "no rows but those in which chosen and rejected are the same",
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
        examples_in(tmp_path / name, form)


def keys_of(cases):
    return {case.example.prompt.lower().replace("  ", " ") for case in cases}


def test_the_split_is_by_prompt_and_a_policy_keeps_it():
    rows = [*ROWS["ilql"], {"prompt": "The  FILM was", "completion": "", "reward": 0}]
    dataset = LanguageDataset(experiment_of("ilql", rows=rows))
    parts = list(map(keys_of, (training_cases(dataset), dataset.selection, dataset.report)))
    assert list(map(len, parts)) == [46, 6, 12]
    assert set.union(*parts) == set(OPENINGS)
    assert keys_of(LanguageDataset(experiment_of("ilql", rows=rows, seed=1)).report) != parts[2]
    rows += [{"prompt": f"{prompt} one", "completion": "", "reward": 0} for prompt in OPENINGS]
    later = LanguageDataset(experiment_of("ilql", rows=rows, seed=1), dataset.split)
    assert keys_of(later.report) & set(OPENINGS) == parts[2]


def test_a_prompt_that_is_held_out_is_never_trained_on():
    held_out = written({"prompt": prompt} for prompt in [*OPENINGS[:3], "my", "our"])
    experiment = experiment_of("grpo", evaluation={"dataset": held_out})
    dataset = LanguageDataset(experiment)
    assert len(dataset.report) == 5
    assert keys_of(training_cases(dataset) + dataset.selection) == set(OPENINGS[3:])
    assert "The prompts of 3 rows are also in evaluation" in checked(experiment).notices["overlap"]
    other = written({"prompt": prompt} for prompt in [*OPENINGS[5:9], "my", "our"])
    seen = Seen(
        keys_to_remember(case.example for case in training_cases(dataset) + dataset.selection)
    )
    later = LanguageDataset(
        experiment_of("grpo", evaluation={"dataset": other}), dataset.split, seen
    )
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
        dataset = LanguageDataset(experiment(choice))
        cases = training_cases(dataset) + dataset.selection
        assert len(cases) == count
    cut = [case.rows[0] for case in cases if case.example.place in dataset.encoder.too_long]
    assert {tuple(map(tokenizer().decode, row[:2])) for row in cut} == {
        (" film" * 5 + " was", " good<end>"),
        ("my song", " good" * 6),
    }


def test_a_cut_conversation_keeps_its_reply():
    def chat(text):
        return {"messages": [USER | {"content": text}, GOOD | {"content": " good"}]}

    rows = [*map(chat, OPENINGS), chat("my" + " film" * 20)]
    dataset = LanguageDataset(
        experiment_of("sft", {"max_length": 8, "too_long": "cut", "loss_on": "all"}, rows=rows)
    )
    cases = training_cases(dataset) + dataset.selection + dataset.report
    (case,) = (case for case in cases if case.example.place in dataset.encoder.too_long)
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


def test_check_runs_the_checks_of_train_on_the_rows_that_it_has_tokenized(monkeypatch):
    tried, try_rewards = [], Inspection.try_rewards
    monkeypatch.setattr(Inspection, "try_rewards", lambda each: tried.append(try_rewards(each)))
    result = survey(experiment_of("sft", rows=[row | {"note": "a"} for row in ROWS["sft"]]))
    assert (len(tried), result.has_run_checks) == (1, True)
    assert result.notices["unused"] == "These columns are not used: note."
    with pytest.raises(InputError, match="no_such_module"):
        survey(experiment_of("sft", callbacks=["no_such_module:Callback"]))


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
        ("A model=m algorithm=dpo", "dpo plays no episodes"),
        ("m algorithm=dqn reward=json", "dqn does not train a language model. These do: ppo, sft"),
        ("A evaluation.dataset=d", "evaluation.dataset: this is for logs .* or for a lang"),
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
    assert len([resolve(file) for file in EXAMPLES.glob("*.yaml")]) == 12
    for name, rows in runpy.run_path(EXAMPLES / "make_data.py")["files"]().items():
        stored = (EXAMPLES / f"data/{name}.jsonl").read_text().splitlines()
        assert list(map(json.loads, stored)) == rows
