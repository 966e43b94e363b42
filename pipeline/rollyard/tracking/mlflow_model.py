"""The exported policy as an MLflow model that needs no Rollyard. It is also a policy folder."""

import json
import shutil
import tempfile
import zipfile
from importlib.metadata import packages_distributions, version
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import numpy as np
from mlflow.models import ModelSignature
from mlflow.types import ParamSchema, ParamSpec, Schema, TensorSpec

from rollyard.environment.loading.own_code import names_imported
from rollyard.environment.spaces.structure import Leaf, rebuild
from rollyard.policy.loading import DESCRIPTION_FILE, stored_spaces
from rollyard.policy.policy import SOURCE_DIR
from rollyard.tracking import model_loader

# The models of release 0.1.0 name this module as their loader.
_load_pyfunc = model_loader._load_pyfunc

_LOADER = "rollyard_model"
_PACKAGE = Path(__file__).parents[1]
# What `rollyard.load_policy` imports.
_REQUIRED = ("cloudpickle", "gymnasium", "numpy", "pydantic", "ruamel.yaml", "safetensors", "scipy")


def save_model(policy_dir: Path, folder: Path) -> None:
    description = json.loads((policy_dir / DESCRIPTION_FILE).read_bytes())
    spaces = list(map(rebuild, stored_spaces(policy_dir)))
    with tempfile.TemporaryDirectory() as scratch:
        loader = shutil.copy(model_loader.__file__, Path(scratch, f"{_LOADER}.py"))
        bundle = Path(scratch, model_loader.BUNDLE)
        with zipfile.ZipFile(bundle, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            for file in sorted(_PACKAGE.rglob("*.py")):
                archive.write(file, "rollyard" / file.relative_to(_PACKAGE))
        mlflow.pyfunc.save_model(
            str(folder),
            loader_module=_LOADER,
            code_paths=[str(loader), str(bundle)],
            pip_requirements=_requirements(policy_dir, description),
            signature=_signature(description, spaces[1]) if spaces else None,
            metadata={"observation_space": f"{spaces[0]!s:.2000}"} if spaces else None,
        )
    shutil.copytree(policy_dir, folder, dirs_exist_ok=True)


def _signature(description: dict[str, Any], actions: object) -> ModelSignature:
    """It has no schema of inputs, which the policy checks itself.

    Under a tensor schema MLflow refuses lists and float64, and under a schema of columns it drops
    surplus ones without a word.
    """
    outputs = None
    if isinstance(actions, Leaf):
        outputs = Schema([TensorSpec(np.dtype(actions.dtype), (-1, *(actions.shape or ())))])
    sample = ParamSpec("sample", "boolean", description.get("sampled", False))
    params = ParamSchema([sample, ParamSpec("seed", "long", -1)])
    return ModelSignature(outputs=outputs, params=params)


def _requirements(policy_dir: Path, description: dict[str, Any]) -> list[str]:
    """They are pinned to the versions installed here. A custom network adds what it imports."""
    names, network = set(_REQUIRED), description.get("network", {})
    if network.get("kind") == "torch":
        names.add("torch")
    if custom := network.get("settings", {}).get("custom"):
        modules = {custom.partition(":")[0]}
        for file in (policy_dir / SOURCE_DIR).rglob("*.py"):
            modules.update(names_imported(file.read_bytes(), None))
        offered = packages_distributions()
        names |= {name for module in modules for name in offered.get(module.partition(".")[0], ())}
        if any(module.startswith("rollyard") for module in modules):
            names.add("numba")
    return [
        f"{'ray[rllib]' if name == 'ray' else name}=={version(name).partition('+')[0]}"
        for name in sorted(names - {"rollyard"})
    ]
