"""What MLflow runs to load a policy. A copy of this file goes with each model.

It uses only Rollyard's public interface, so that it works with whichever release is installed.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from gymnasium import spaces

BUNDLE = "rollyard.zip"
_OBSERVATION, _MASK = "observation", "action_mask"


class PolicyModel:
    def __init__(self, policy: Any) -> None:
        self.policy = policy

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        """Actions for a batch: an array, a list, or a DataFrame with a row for each.

        Masks come as `action_mask`, in a column or a key beside `observation` or beside its fields.
        For a policy with memory or stacked frames, the rows are one episode's steps from its start.
        `params` may say whether to `sample`, and give a `seed` for that.
        """
        from rollyard import InputError

        params = params or {}
        seed = params.get("seed", -1)
        self.policy.reset(seed if seed >= 0 else None)
        if self.policy.kind == "language":
            return self._answers_of_language_model(model_input, params.get("sample"))
        if self.policy.kind == "multi_agent":
            return self._actions_of_team(model_input, params.get("sample"))
        if not getattr(self.policy, "has_memory", True):  # a policy over options has no such flag
            return self.policy.act_batch(model_input, sample=params.get("sample"))
        if isinstance(model_input, pd.DataFrame):
            model_input = self._rows_of(model_input)
        if isinstance(model_input, dict):  # a batch of each field
            if isinstance(table := model_input.get(_OBSERVATION), pd.DataFrame):
                model_input = model_input | {_OBSERVATION: self._rows_of(table)}
            model_input = [
                dict(zip(model_input, row, strict=True))
                for row in zip(*model_input.values(), strict=True)
            ]
        actions = []
        for row, observation in enumerate(model_input):
            try:
                actions.append(self.policy.act(observation, sample=params.get("sample")))
            except InputError as error:
                text = f"`predict` takes a batch of observations. In row {row:,}: {error}"
                raise InputError(text) from None
        is_nested = isinstance(self.policy.action_space, spaces.Dict | spaces.Tuple)
        return actions if is_nested else np.array(actions)

    def _rows_of(self, table: pd.DataFrame) -> Any:
        is_dict = isinstance(self.policy.observation_space, spaces.Dict)
        if is_dict or set(table.columns) == {_OBSERVATION, _MASK}:
            return table.to_dict("records")
        if _MASK in table.columns:
            return {_OBSERVATION: table.drop(columns=_MASK).to_numpy(), _MASK: table[_MASK]}
        return table.to_numpy()

    def _answers_of_language_model(self, texts: Any, sample: bool | None) -> Any:
        """A list of prompts, or a table with `prompt`. A reward model also needs `completion`."""
        if isinstance(texts, pd.DataFrame):
            names = ["prompt"] if len(texts.columns) == 1 else texts.columns
            texts = texts.set_axis(names, axis="columns").to_dict("list")
        if not isinstance(texts, dict):
            texts = {"prompt": list(texts)}
        if "completion" in texts:
            return self.policy.score(texts["prompt"], texts["completion"])
        return self.policy.generate(texts["prompt"], sample=sample)

    def _actions_of_team(self, steps: Any, sample: bool | None) -> Any:
        """Each step is a dict of observations by agent. In a DataFrame, an absent one is empty.

        With masks, a step has one such dict as `observation` and another as `action_mask`.
        """

        def act(step: Any) -> Any:
            if isinstance(step, dict) and step.keys() == {_OBSERVATION, _MASK}:
                return self.policy.act(step[_OBSERVATION], action_mask=step[_MASK], sample=sample)
            return self.policy.act(step, sample=sample)

        if isinstance(steps, dict):
            return act(steps)
        if isinstance(steps, pd.DataFrame):
            steps = [row.dropna().to_dict() for _, row in steps.iterrows()]
        return list(map(act, steps))


def _load_pyfunc(path: str) -> PolicyModel:
    """MLflow's documented hook for a `loader_module`."""
    # Last, so that it serves only where Rollyard is not installed.
    if (bundle := str(Path(path, "code", BUNDLE))) not in sys.path:
        sys.path.append(bundle)
    import rollyard

    return PolicyModel(rollyard.load_policy(path))
