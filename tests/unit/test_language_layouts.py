"""The layouts and the places that people's datasets come in."""

import gzip
import json
import shutil
from pathlib import Path

import datasets
import pandas as pd
import pytest

from rollyard import InputError
from rollyard.config.layers import command_line_layer
from rollyard.config.loading import from_yaml, resolve
from rollyard.core.conversation import joined
from rollyard.data.language import records
from rollyard.tasks.language.dataset import LanguageDataset
from rollyard.tasks.language.survey import survey
from tests.language import (
    BYTE_CHAT,
    ROWS,
    byte_tokenizer,
    examples_in,
    experiment_of,
    of_bytes,
    said,
    written,
)
from tests.trials import checked

SYSTEM, ASKED, REPLY = said("system", "Be brief."), said("user", "Why?"), said("assistant", "So.")
WRONG = said("assistant", "No.")
CALL = {"type": "function", "function": {"name": "look", "arguments": {"at": "sky"}}}
CALLING = said("assistant", "", tool_calls=[CALL])
LOOK = {"name": "look", "description": "Looks up."}


def shared(speaker, value):
    return {"from": speaker, "value": value}


def chats_of(row, form):
    (example,) = examples_in(written([row]), form, has_template=True)
    return [joined(example.prompt, each) for each in example.completions] or [example.prompt]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, ASKED, REPLY], "prompt": "Why?"},
        {"messages": json.dumps([SYSTEM, ASKED, REPLY])},
        {"text": str([SYSTEM, ASKED, REPLY])},
        {"system": "Be brief.", "messages": [ASKED, REPLY]},
        {"messages": [said("developer", "Be brief."), ASKED, REPLY | {"weight": 1}]},
        {"messages": [SYSTEM, ASKED, said("assistant", [{"type": "text", "text": "So."}])]},
        {
            "conversations": [
                shared("system", "Be brief."),
                shared("human", "Why?"),
                shared("gpt", "So."),
            ]
        },
        {"System": "Be brief.", "Instruction": "Why?", "input": "", "output": "So.", "text": "#"},
        {"system_prompt": "Be brief.", "question": "Why?", "response": "So."},
        {"system": "Be brief.", "prompt": "Why?", "response": "So.", "text": "Why? So."},
        {"prompt": [SYSTEM, ASKED], "completion": [SYSTEM, ASKED, REPLY]},
        {"context_messages": [SYSTEM, ASKED], "output": "So."},
        {"context": [SYSTEM, ASKED], "response": "So."},
        {"request": {"messages": [SYSTEM, ASKED]}, "response": {"choices": [{"message": REPLY}]}},
    ],
    ids=lambda row: "-".join(row),
)
def test_every_layout_of_a_demonstration_gives_the_same_conversation(row):
    (chat,) = chats_of(row, "demonstrations")
    assert (chat.messages, chat.learned) == ([SYSTEM, ASKED, REPLY], [False, False, True])


@pytest.mark.parametrize(
    "row",
    [
        {"system": "Be brief.", "question": "Why?", "chosen": "So.", "rejected": "No."},
        {"prompt": [SYSTEM, ASKED], "chosen": [ASKED, REPLY], "rejected": [ASKED, WRONG]},
        {"chosen": [SYSTEM, ASKED, REPLY], "rejected": [SYSTEM, ASKED, WRONG], "messages": [ASKED]},
        {"prompt": [SYSTEM], "chosen": [ASKED, REPLY], "rejected": [ASKED, WRONG]},
        {
            "input": {"messages": [SYSTEM, ASKED]},
            "preferred_output": [REPLY],
            "non_preferred_output": [WRONG],
        },
        {
            "conversations": [shared("system", "Be brief."), shared("human", "Why?")],
            "chosen": shared("gpt", "So."),
            "rejected": shared("gpt", "No."),
        },
    ],
    ids=lambda row: "-".join(row),
)
def test_every_layout_of_a_pair_has_its_question_once(row):
    assert [chat.messages for chat in chats_of(row, "pairs")] == [
        [SYSTEM, ASKED, REPLY],
        [SYSTEM, ASKED, WRONG],
    ]


def test_a_plain_pair_that_repeats_its_prompt_has_it_once():
    assert chats_of(
        {"prompt": "It is", "chosen": "It is hot", "rejected": "It is cold"}, "pairs"
    ) == [
        "It is hot",
        "It is cold",
    ]


def test_alpacas_input_and_history_are_part_of_the_conversation():
    row = {"instruction": "Sort.", "input": "b a", "output": "a b", "history": [["Why?", "So."]]}
    (chat,) = chats_of(row, "demonstrations")
    assert chat.messages == [ASKED, REPLY, said("user", "Sort.\n\nb a"), said("assistant", "a b")]
    (plain,) = examples_in(written([row]), "demonstrations")
    assert (plain.prompt, plain.completions) == ("Sort.\n\nb a\n", ("a b",))


def test_material_of_any_type_reaches_the_prompt():
    (chat,) = chats_of(
        {"query": "Add.", "context": ["a", "b"], "input": 4, "output": 5}, "demonstrations"
    )
    assert chat.messages == [said("user", "Add.\n\na\n\nb\n\n4"), said("assistant", "5")]


AS_TEXT = {"name": "look", "arguments": '{"at": "sky"}'}


@pytest.mark.parametrize(
    "row",
    [
        {
            "messages": [ASKED, said("assistant", None, tool_calls=[{"function": AS_TEXT}])],
            "tools": [{"type": "function", "function": LOOK}],
        },
        {"messages": [ASKED, said("assistant", None, function_call=AS_TEXT)], "functions": [LOOK]},
        {
            "conversations": [
                shared("human", "Why?"),
                shared("function_call", json.dumps(AS_TEXT)),
            ],
            "tools": json.dumps([LOOK]),
        },
    ],
    ids=["openai", "functions", "sharegpt"],
)
def test_tool_calls_are_read_into_one_form(row):
    (chat,) = chats_of(row, "demonstrations")
    assert chat.messages == [ASKED, CALLING]
    assert chat.tools == [{"type": "function", "function": LOOK}]


def test_parquet_adds_no_argument_of_one_call_to_another(tmp_path):
    other = {"type": "function", "function": {"name": "wait", "arguments": {"days": 2}}}
    chats = [[ASKED, CALLING], [ASKED, said("assistant", "", tool_calls=[other])], [ASKED, REPLY]]
    pd.DataFrame({"messages": chats}).to_parquet(tmp_path / "a[1].parquet")
    found = examples_in(tmp_path / "a[1].parquet", "demonstrations")
    assert [joined(each.prompt, *each.completions).messages for each in found] == chats


def test_chats_that_went_from_parquet_to_csv_are_parsed_or_refused(tmp_path):
    chats = [[ASKED, REPLY], [said("user", "It's {a} {b}\n" * 9), REPLY], [ASKED, CALLING]]
    for count in (2, 3):
        pd.DataFrame({"messages": chats[:count]}).to_parquet(tmp_path / "a.parquet")
        pd.read_parquet(tmp_path / "a.parquet").to_csv(tmp_path / f"{count}.csv", index=False)
    found = examples_in(tmp_path / "2.csv", "demonstrations")
    assert [joined(each.prompt, *each.completions).messages for each in found] == chats[:2]
    with pytest.raises(InputError, match=r"3\.csv, line \d: messages .* cannot be read back"):
        examples_in(tmp_path / "3.csv", "demonstrations")


def test_json_that_is_to_be_learned_stays_text():
    users = '[{"role": "admin", "content": "all"}]'
    assert chats_of({"prompt": "List: ", "completion": users}, "demonstrations") == [
        f"List: {users}"
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [ASKED, REPLY | {"weight": 0.5}]}, "the weight 0.5. Use 0 or 1"),
        ({"messages": [said("user", [{"type": "image_url"}]), REPLY]}, "of the type 'image_url'"),
        ({"messages": [ASKED, REPLY], "images": ["a.png"]}, "it has images"),
        ({"messages": [ASKED, said("agent", "So.")]}, "whose roles are user, agent"),
        ({"messages": "Why? So."}, "cannot be read back"),
        ({"messages": [ASKED, REPLY], "tools": [{"type": "function"}]}, "each with a name"),
    ],
)
def test_what_cannot_be_learned_is_refused_by_name(row, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        chats_of(row, "demonstrations")


def test_a_sheets_row_of_totals_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion,reward\nSum, it,1\nIt is, so,2\nTotal:,,3\n")
    with pytest.raises(InputError, match="line 4: the last row is labelled 'Total:'"):
        examples_in(tmp_path / "a.csv", "rewarded")


def test_values_keep_their_types_which_they_would_not_in_the_json_reader_of_datasets(tmp_path):
    rows = [{"prompt": "2020-01-01", "answer": "5"}, {"prompt": "2021-01-01", "answer": 5}]
    found = examples_in(file := written(rows), "prompts")
    assert [{"prompt": each.prompt} | each.columns for each in found] == rows
    assert datasets.Dataset.from_json(file, cache_dir=str(tmp_path)).to_list() != rows


def test_ties_and_unused_columns_are_left_out_and_named():
    rows = [row | {"source": "web", "score": 1} for row in ROWS["dpo"]]
    for row in rows[3:8]:
        row["rejected"] = row["chosen"]
    experiment = experiment_of("dpo", rows=rows)
    notices = "\n".join(checked(experiment).notices.values())
    assert "leaves out 5 rows in which chosen and rejected are the same" in notices
    assert "These columns are not used: source, score." in notices
    details = survey(experiment).details["language"]
    assert (sum(details["rows"].values()), details["unused_columns"]) == (59, ["source", "score"])


def test_a_run_of_release_0_2_0_keeps_its_columns_and_its_loss():
    rows = [{"messages": [said("user", each), REPLY], "tools": [LOOK]} for each in "abcdefg"]
    stored = experiment_of("sft", model=of_bytes(), rows=rows).model_dump()
    today = survey(from_yaml(json.dumps(stored), "today's")).details["language"]
    assert today["example"]["with_loss"].startswith("<|user|>You can call these tools:")
    for key in ("layouts", "loss_on", "lora_modules"):
        del stored["params"][key]
    details = survey(from_yaml(json.dumps(stored), "0.2.0")).details["language"]
    assert details["unused_columns"] == ["tools"]
    assert details["example"]["with_loss"].startswith("<«|user|>")


def tides(place: str) -> str:
    """Says when the tide turns.

    Args:
        place: A harbour.
    """


def test_the_template_its_variables_and_the_tools_reach_the_model(tmp_path):
    file = tmp_path / "own.jinja"
    file.write_text("{{ tone }}/{{ tongue }}/" + BYTE_CHAT)
    rows = [
        {"prompt": f"Q{n}", "completion": "A", "chat_template_kwargs": {"tongue": "fr", "odd": 1}}
        for n in range(9)
    ]
    settings = {"chat_template": str(file), "chat_template_kwargs": {"tone": "dry", "tongue": "en"}}
    experiment = experiment_of(
        "sft", model=of_bytes(), rows=rows, tools=f"{__name__}:tides", **settings
    )
    example = survey(experiment).details["language"]["example"]["with_loss"]
    assert example.startswith('dry/fr/<|user|>You can call these tools:\n{"name": "tides"')
    assert example.endswith("<end><|assistant|>«A<end>»")
    assert checked(experiment).notices["dataset: keys"].endswith("chat_template_kwargs: odd.")
    with pytest.raises(InputError, match="the chat template does not read tone"):
        checked(experiment_of("sft", chat_template_kwargs={"tone": "dry"}))


def test_a_text_that_a_template_has_made_starts_and_ends_once():
    model = of_bytes(byte_tokenizer(adds_start=True))
    rows = [{"text": f"<start><|user|>Q{n}<end>\n<|assistant|>A<end>\n"} for n in range(9)]
    example = survey(experiment_of("sft", model=model, rows=rows)).details["language"]["example"]
    assert [example["with_loss"].count(token) for token in ("<start>", "<end>")] == [1, 2]


@pytest.fixture
def places(tmp_path, monkeypatch):
    """The same 64 rows in each way of storing them, beside rows that are for testing."""
    monkeypatch.chdir(tmp_path)
    rows, others = ROWS["sft"], [{"prompt": f"our {n}", "completion": " bad"} for n in "ab"]
    for folder in ("shards", "repository/data"):
        Path(folder).mkdir(parents=True)
    Path("shards/a.jsonl.gz").write_bytes(gzip.compress(Path(written(rows[:20])).read_bytes()))
    pd.DataFrame(rows[20:40]).to_csv("shards/b.csv", index=False)
    pd.DataFrame(rows[40:]).to_parquet("shards/c.parquet")
    for name, part in {"train-00000-of-00002": rows[:9], "train-00001-of-00002": rows[9:]}.items():
        pd.DataFrame(part).to_parquet(f"repository/data/{name}.parquet")
    pd.DataFrame(others).to_parquet("repository/data/test-00000-of-00001.parquet")
    splits = {"train": datasets.Dataset.from_list(rows), "test": datasets.Dataset.from_list(others)}
    datasets.DatasetDict(splits).save_to_disk("saved")


@pytest.mark.parametrize(
    "given",
    [
        "shards",
        "shards/*",
        ["shards/a.jsonl.gz", "shards/[bc].*"],
        "saved",
        "saved/train",
        "repository",
    ],
    ids=str,
)
def test_a_dataset_is_read_wherever_it_lies(given, places):
    experiment = experiment_of("sft", dataset=given)
    assert [each.prompt for each in LanguageDataset(experiment).table] == [
        r["prompt"] for r in ROWS["sft"]
    ]
    found = checked(experiment)
    assert found.provenance.data
    assert ("test" in found.notices.get("dataset: splits", "")) == (
        given in ("saved", "repository")
    )


@pytest.mark.parametrize("folder", ["saved", "repository"])
def test_the_score_takes_a_folders_test_split(folder, places):
    dataset = LanguageDataset(experiment_of("sft", dataset=folder, evaluation={"dataset": folder}))
    assert {case.example.prompt for case in dataset.report} == {"our a", "our b"}


def test_a_folder_with_several_datasets_is_refused_and_a_pattern_takes_them(places):
    shutil.copy("shards/c.parquet", "repository/data/train_gen-00000-of-00001.parquet")
    Path("saved/dataset_dict.json").unlink()
    for folder, names in (("repository/data", "train, train_gen"), ("saved", "test, train")):
        with pytest.raises(InputError, match=f"holds several datasets or splits: {names}"):
            examples_in(Path(folder).resolve(), "demonstrations")
    assert len(examples_in(Path("saved/t*").resolve(), "demonstrations")) == 66


def test_a_name_that_is_no_path_is_asked_of_the_hub(places, monkeypatch):
    asked = []

    def load_dataset(repository, config, split):
        asked.append((repository, config, split, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS))
        return datasets.load_from_disk("saved/train")

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert (
        len(LanguageDataset(experiment_of("sft", dataset="owner/sums:main:train[:64]")).table) == 64
    )
    assert set(asked) == {("owner/sums", "main", "train[:64]", False)}
    for misspelt in ("shards/trian", "data/train.jsonl"):
        experiment = resolve("m", command_line_layer(["algorithm=sft", f"dataset={misspelt}"]))
        assert experiment.experiment.dataset == str(Path(misspelt).resolve())


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_too_many_rows_are_refused_before_any_is_read(name, tmp_path, monkeypatch):
    table = pd.DataFrame({"prompt": ["two\nlines"] * 11})
    table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    table.to_csv(tmp_path / "a.csv", index=False)
    table.to_parquet(tmp_path / "a.parquet")
    monkeypatch.setattr(records, "MAX_ROWS", 11)
    assert len(examples_in(tmp_path / name, "prompts")) == 11
    monkeypatch.setattr(records, "MAX_ROWS", 10)
    monkeypatch.delattr(records, "read_records")
    with pytest.raises(InputError, match="passes the limit of 10 rows"):
        experiment_of("grpo", dataset=str(tmp_path / name)).task().survey()


@pytest.mark.parametrize("indent", [None, 1])
def test_a_row_may_lie_across_the_chunks_that_are_read(indent, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_CHUNK", 7)
    (tmp_path / "a.json").write_text(json.dumps(ROWS["grpo"], indent=indent))
    found = examples_in(tmp_path / "a.json", "prompts")
    assert [{"prompt": each.prompt} for each in found] == ROWS["grpo"]
    assert found[-1].place.endswith(f"line {191 if indent else 1}")
    (tmp_path / "b.json").write_text(json.dumps(ROWS["grpo"], indent=indent)[:-1])
    with pytest.raises(InputError, match="the list is not closed"):
        examples_in(tmp_path / "b.json", "prompts")
