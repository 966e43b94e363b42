"""Tokenizing the rows that a run will reach and trying its rewards, before it starts."""

import array
import itertools
import math
import re

from rollyard.config.schema import Experiment
from rollyard.core.conversation import Conversation
from rollyard.core.errors import failures_as_bad_input
from rollyard.core.records import Plan
from rollyard.nn.language.loading import CPU
from rollyard.nn.language.packing import Tokens
from rollyard.reports.wording import count_of
from rollyard.seeds import Episodes
from rollyard.storage import migrations
from rollyard.tasks.language.cases import Case
from rollyard.tasks.language.completions import episodes_in
from rollyard.tasks.language.dataset import LanguageDataset
from rollyard.tasks.language.episode_batches import notices_about
from rollyard.tasks.language.files import parts_by_setting
from rollyard.tasks.language.reward_function import Answer
from rollyard.tasks.language.rewards import Rewards
from rollyard.tasks.language.spec import REWARD, budget_in_epochs, has_episodes, params_of
from rollyard.tasks.language.trying import tried_episodes

# So many rows are tokenized even if the budget reaches fewer: by `train`, and by `check`.
_AT_LEAST, _AT_LEAST_IF_THOROUGH = 2000, 5000
_MOST_NAMED = 20


class Inspection:
    """A row that cannot be tokenized raises here. Each seed has its own order and split.

    Attributes:
        experiment: with the `steps` that a budget in epochs sets.
        first: the case that training will meet first.
        training_rows: their number, less those that were found too long and left out.
        lengths: the tokens of each row that are only read, and those that carry loss.
    """

    def __init__(self, experiment: Experiment, dataset: LanguageDataset, plan: Plan) -> None:
        self.experiment, self.dataset = experiment, dataset
        self.rewards: Rewards | None = None
        self.rows_tokenized = self.longest = 0
        self.lengths = {"prompt": array.array("q"), "completion": array.array("q")}
        self.notices: dict[str, str] = {}
        total, epochs = len(dataset.training_rows), budget_in_epochs(experiment) or 0
        budget = max(experiment.steps, math.ceil(epochs * total)) + params_of(experiment).batch_size
        least = _AT_LEAST_IF_THOROUGH if plan.is_thorough else _AT_LEAST
        wanted = max(budget, least) if plan.kind == "train" else total
        cases = itertools.takewhile(lambda each: each[0] <= total, dataset.training_cases())
        _, self.first = next(dataset.training_cases())
        for _, case in itertools.islice(cases, wanted):
            self._note(case)
        is_skipping = params_of(experiment).too_long == "skip"
        self.training_rows = total - is_skipping * len(dataset.encoder.too_long)
        for case in (*dataset.selection, *dataset.report):
            self._note(case)
        self.rows_tokenized += is_skipping * len(dataset.encoder.too_long)
        # A run that has trained keeps its `steps`, which a resume may have raised.
        if epochs and not plan.has_trained:
            steps = math.ceil(epochs * self.training_rows)
            self.experiment = experiment.model_copy(update={"steps": steps})

    def try_rewards(self) -> None:
        """Any env is tried too, with the same fixed reply."""
        if not (self.experiment.reward or self.experiment.env):
            return
        dataset, text = self.dataset, " A completion to try the reward on."
        ids, examples = (
            dataset.tokenizer.prompt(text),
            (self.first.example, dataset.report[0].example),
        )
        answers = [Answer(example, text, ids) for example in examples]
        if has_episodes(self.experiment):
            with failures_as_bad_input():
                answers = tried_episodes(self.experiment, dataset.tokenizer, examples, text.strip())
            self.notices |= notices_about(episodes_in(answers))
        self.rewards = Rewards(self.experiment, dataset.columns, CPU, {})
        self.rewards.require_answers(itertools.chain(*dataset.tables.values()))
        with failures_as_bad_input():
            self.rewards(answers, Episodes.TRAINING)

    @property
    def unused_columns(self) -> list[str]:
        """Those that neither the examples nor a reward read."""
        read = self.rewards.columns_read if self.rewards else set()
        tables = self.dataset.tables.values()
        names = (name for table in tables for name in table.columns if name in table.unused)
        return [name for name in dict.fromkeys(names) if name not in read]

    def _note(self, case: Case) -> None:
        if self.experiment.env is not None:  # which decides what the model reads
            return
        self.rows_tokenized += 1
        for row in case.rows or [Tokens(case.prompt)]:
            self.lengths["prompt"].append(len(row.prompt) + len(row.completion) - len(row.targets))
            self.lengths["completion"].append(len(row.targets))
            self.longest = max(self.longest, len(row.inputs))
        example, prompt = case.example, case.example.prompt
        is_sampled = self.experiment.spec.measure == REWARD or not case.rows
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


def notices_about_data(inspection: Inspection) -> dict[str, str]:
    experiment, dataset = inspection.experiment, inspection.dataset
    notices = dict(inspection.notices)
    if dataset.encoder.too_long:
        done = "left out" if params_of(experiment).too_long == "skip" else "cut"
        notices["too long"] = f"{about_long_rows(dataset)}. Such rows are {done}."
    if dataset.overlap.any():
        first = dataset.table.at(int(dataset.overlap.argmax()))
        notices["overlap"] = (
            f"The prompts of {count_of(int(dataset.overlap.sum()), 'row')} are also in "
            f"evaluation.dataset, the first in {first.place}. Training leaves those rows out."
        )
    if unused := inspection.unused_columns:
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
    return notices | migrations.notices_about_starting_model(dataset.tokenizer.source.folder)


def about_long_rows(dataset: LanguageDataset) -> str:
    too_long, limit = dataset.encoder.too_long, dataset.encoder.limit
    place, length = next(iter(too_long.items()))
    rows = count_of(len(too_long), "row")
    return f"The limit of {limit:,} tokens is passed by {rows}, such as {place} ({length:,})"


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(f"{name:.80}" for name in names[:_MOST_NAMED]) + more
