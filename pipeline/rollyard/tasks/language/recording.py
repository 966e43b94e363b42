"""The conversations that `rollyard record` writes of a language model, in a form that sft reads."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rollyard.config.secrets import scrub_within
from rollyard.core.conversation import Conversation, joined
from rollyard.core.errors import InputError
from rollyard.storage.files import write_whole
from rollyard.tasks.env.recording import Recording
from rollyard.tasks.language.reward_function import Answer

FILE_NAME = "episodes.jsonl"


def new_file_in(folder: Path) -> Path:
    if (file := folder / FILE_NAME).exists():
        raise InputError(f"output: {file} exists. Name another folder, such as one inside this.")
    return file


def write_transcripts(
    file: Path, answers: Sequence[Answer], rewards: np.ndarray, secrets: Sequence[str]
) -> Recording:
    """An episode in which the model never spoke is left out."""
    rows = [
        _row_of(answer) | {"reward": None if math.isnan(reward) else reward}
        for answer, reward in zip(answers, rewards.tolist(), strict=True)
        if answer.ids
    ]
    lines = (json.dumps(scrub_within(row, secrets), default=str) for row in rows)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_whole(file, "".join(f"{line}\n" for line in lines).encode())
    except OSError as error:
        raise InputError(f"output: cannot write {file}: {error.strerror or error}.") from None
    turns = sum(len(each.episode.turns) if each.episode else 1 for each in answers)
    return Recording(file, len(rows), turns, float(np.nanmean(rewards)))


def _row_of(answer: Answer) -> dict[str, Any]:
    prompt, episode = answer.example.prompt, answer.episode
    whole = joined(prompt, answer.text) if episode is None else episode.conversation
    if not isinstance(whole, Conversation):
        return {"prompt": prompt, "completion": answer.text, "finished": answer.is_finished}
    # An assistant's message that came with the prompt is not the model's own.
    messages = [
        message | {"weight": 0} if message["role"] == "assistant" and not is_own else message
        for message, is_own in zip(whole.messages, whole.learned, strict=True)
    ]
    further = {"tools": whole.tools, "chat_template_kwargs": whole.template_kwargs}
    row = {"messages": messages} | {key: value for key, value in further.items() if value}
    return row | {"finished": answer.is_finished}
