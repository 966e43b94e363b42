"""The exported policy as an MLflow model. Its folder is also a policy folder."""

import shutil
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import numpy as np
import pandas as pd
from gymnasium import spaces

from rollyard.errors import InputError
from rollyard.policy.policy import Policy, read_policy
from rollyard.tracking.provenance import origin


def save_model(policy_dir: Path, folder: Path) -> None:
    mlflow.pyfunc.save_model(
        str(folder), loader_module=__name__, pip_requirements=[origin()["requirement"]]
    )
    shutil.copytree(policy_dir, folder, dirs_exist_ok=True)


class PolicyModel:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> Any:
        """Greedy actions for a batch: an array, a list, or a DataFrame with a row for each.

        For a policy with memory or stacked frames, the rows are one episode's steps from its start.
        """
        self.policy.reset()
        space = self.policy.observation_space
        if isinstance(model_input, pd.DataFrame):
            model_input = (
                model_input.to_dict("records")
                if isinstance(space, spaces.Dict)
                else model_input.to_numpy()
            )
        if isinstance(model_input, dict):  # a batch of each field
            model_input = [
                dict(zip(model_input, row, strict=True))
                for row in zip(*model_input.values(), strict=True)
            ]
        try:
            actions = [self.policy.act(observation) for observation in model_input]
        except InputError as error:
            raise InputError(f"`predict` takes a batch of observations. In one: {error}") from None
        is_nested = isinstance(self.policy.action_space, spaces.Dict | spaces.Tuple)
        return actions if is_nested else np.array(actions)


def _load_pyfunc(path: str) -> PolicyModel:
    """MLflow's documented hook for a `loader_module`."""
    return PolicyModel(read_policy(Path(path)))
