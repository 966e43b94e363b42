"""Tokenizing the rows that a run will reach before it starts, and the notices about them."""

import array
import itertools
import json
import math
import re
from dataclasses import dataclass, field

from rollyard.config.schema import Experiment
from rollyard.core.conversation import Conversation
from rollyard.core.records import Plan
from rollyard.nn.language.packing import Tokens
from rollyard.policy.loading import DESCRIPTION_FILE
from rollyard.reports.wording import count_of
from rollyard.tasks.language.cases import Case
from rollyard.tasks.language.dataset import LanguageDataset
from rollyard.tasks.language.files import parts_by_setting
from rollyard.tasks.language.rewards import Rewards
from rollyard.tasks.language.spec import REWARD, budget_in_epochs, params_of, spec_of

# So many rows are tokenized even if the budget reaches fewer: by `train`, and by `check`.
_AT_LEAST, _AT_LEAST_IF_THOROUGH = 2000, 5000
_MOST_NAMED = 20


@dataclass
class Inspection:
    """`lengths` has the tokens of each row that are only read, and those that carry loss."""

    dataset: LanguageDataset
    first: Case  # that training will meet
    training_rows: int = 0  # less those that were found too long and left out
    rows_tokenized: int = 0
    longest: int = 0
    lengths: dict[str, array.array] = field(default_factory=dict)
    notices: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, experiment: Experiment, dataset: LanguageDataset, plan: Plan) -> "Inspection":
        """A row that cannot be tokenized raises here. Each seed has its own order and split."""
        total, batch = len(dataset.training_rows), params_of(experiment).batch_size
        epochs = budget_in_epochs(experiment) or 0
        budget = max(experiment.steps, math.ceil(epochs * total)) + batch
        least = _AT_LEAST_IF_THOROUGH if plan.is_thorough else _AT_LEAST
        wanted = max(budget, least) if plan.kind == "train" else total
        cases = itertools.takewhile(lambda each: each[0] <= total, dataset.training_cases())
        inspection = cls(dataset, next(dataset.training_cases())[1])
        inspection.lengths = {"prompt": array.array("q"), "completion": array.array("q")}
        for _, case in itertools.islice(cases, wanted):
            inspection._note(experiment, case)
        is_skipping = params_of(experiment).too_long == "skip"
        inspection.training_rows = total - is_skipping * len(dataset.encoder.too_long)
        for case in (*dataset.selection, *dataset.report):
            inspection._note(experiment, case)
        inspection.rows_tokenized += is_skipping * len(dataset.encoder.too_long)
        return inspection

    def _note(self, experiment: Experiment, case: Case) -> None:
        self.rows_tokenized += 1
        for row in case.rows or [Tokens(case.prompt)]:
            self.lengths["prompt"].append(len(row.prompt) + len(row.completion) - len(row.targets))
            self.lengths["completion"].append(len(row.targets))
            self.longest = max(self.longest, len(row.inputs))
        example, prompt = case.example, case.example.prompt
        is_sampled = spec_of(experiment).measure == REWARD or not case.rows
        if is_sampled and isinstance(prompt, str) and prompt.endswith(" "):
            self.notices.setdefault(
                "space",
                f"{example.place}: the prompt ends in a space. Most tokens begin with their own, "
                "so a model continues it badly. Remove it.",
            )
        if example.is_prompt_inferred:
            self.notices["inferred"] = (
                "Some pairs have no prompt, so it is taken to be all that both texts begin with. "
                "Pairs that begin alike are kept on one side of the split."
            )
        if not isinstance(prompt, Conversation) and self.dataset.tokenizer.inner.chat_template:
            what = "is learned whole" if example.is_whole else "gets no chat template"
            self.notices.setdefault(
                "plain",
                f"{example.place}: this is plain text, which {what}. For a chat, give `messages`, "
                "or `question` and `response`.",
            )


def notices_about(
    experiment: Experiment, inspection: Inspection, rewards: Rewards | None
) -> dict[str, str]:
    dataset, notices = inspection.dataset, dict(inspection.notices)
    if dataset.encoder.too_long:
        done = "left out" if params_of(experiment).too_long == "skip" else "cut"
        notices["too long"] = f"{about_long_rows(dataset)}. Such rows are {done}."
    if dataset.overlap.any():
        first = dataset.table.at(int(dataset.overlap.argmax()))
        notices["overlap"] = (
            f"The prompts of {count_of(int(dataset.overlap.sum()), 'row')} are also in "
            f"evaluation.dataset, the first in {first.place}. Training leaves those rows out."
        )
    if unused := unused_columns(dataset, rewards):
        notices["unused"] = f"These columns are not used: {_listed(unused)}."
    template = str(dataset.tokenizer.inner.chat_template)
    for key, table in dataset.tables.items():
        for reason, count in table.left_out.items():
            notices[f"{key}: {reason}"] = (
                f"{key}: it leaves out {count_of(count, 'row')} in which {reason}, the first in "
                f"{table.first_left_out[reason]}."
            )
        unread = [k for k in table.template_keys if not re.search(rf"\b{re.escape(k)}\b", template)]
        if unread:
            notices[f"{key}: keys"] = (
                f"{key}: the chat template does not read these keys of the messages or of "
                f"chat_template_kwargs: {_listed(sorted(unread))}."
            )
        if others := sorted(table.roles - {"system", "user", "assistant", "tool"}):
            notices[f"{key}: roles"] = (
                f"{key}: the turns of these roles are only read, and never learned: "
                f"{_listed(others)}. If one is the assistant's, rename it."
            )
    for key, _, passed_over in parts_by_setting(experiment):
        if passed_over:
            notices[f"{key}: splits"] = (
                f"{key}: these are of another split, and not taken: {_listed(passed_over)}."
            )
    if dataset.makes_pairs:
        labelled = ", and are model-labelled" if dataset.is_model_labelled else ""
        notices["pairs"] = (
            "The dataset has only prompts. Its pairs are the best and the worst completions of the "
            f"starting model by the reward{labelled}."
        )
    if _starts_from_format_1(dataset):
        notices["chain"] = (
            "model: release 0.2.0 kept no record of what this model was trained on. Give an "
            "evaluation.dataset that it has never met."
        )
    return notices


def unused_columns(dataset: LanguageDataset, rewards: Rewards | None) -> list[str]:
    """Those that neither the examples nor a reward read."""
    read = rewards.columns_read if rewards else set()
    tables = dataset.tables.values()
    names = (name for table in tables for name in table.columns if name in table.unused)
    return [name for name in dict.fromkeys(names) if name not in read]


def about_long_rows(dataset: LanguageDataset) -> str:
    too_long, limit = dataset.encoder.too_long, dataset.encoder.limit
    place, length = next(iter(too_long.items()))
    rows = count_of(len(too_long), "row")
    return f"The limit of {limit:,} tokens is passed by {rows}, such as {place} ({length:,})"


def _starts_from_format_1(dataset: LanguageDataset) -> bool:
    folder = dataset.tokenizer.source.folder
    if folder is None or not (file := folder / DESCRIPTION_FILE).is_file():
        return False
    return "report_below" in json.loads(file.read_bytes())["origin"]["split"]


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(f"{name:.80}" for name in names[:_MOST_NAMED]) + more
