"""Saving a policy as an MLflow model that needs no Rollyard and is a policy folder too."""

import json
import platform
import shutil
import zipfile
import zlib
from importlib.metadata import packages_distributions, version
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import numpy as np
from mlflow.models import Model, ModelSignature
from mlflow.types import ParamSchema, ParamSpec, Schema, TensorSpec

from rollyard.config import yaml_text
from rollyard.environment.loading.own_code import names_imported
from rollyard.environment.spaces.structure import Leaf, rebuild
from rollyard.policy.loading import DESCRIPTION_FILE, stored_spaces
from rollyard.policy.stored_code import SOURCE_DIR
from rollyard.tracking import model_loader

# Stored models name this module as their loader.
_load_pyfunc = model_loader._load_pyfunc

_CODE_DIR = "code"
_PACKAGE = Path(__file__).parents[1]
# What `rollyard.load_policy` imports.
_REQUIRED = (
    "cloudpickle",
    "gymnasium",
    "lazy-loader",
    "numpy",
    "pydantic",
    "ruamel.yaml",
    "safetensors",
    "scipy",
)


def save_model(policy_dir: Path, folder: Path) -> None:
    """Write the model. MLflow's `save_model` would spend a second on listing all packages."""
    description = json.loads((policy_dir / DESCRIPTION_FILE).read_bytes())
    spaces = [] if "layout" in description else list(map(rebuild, stored_spaces(policy_dir)))
    (code := folder / _CODE_DIR).mkdir(parents=True)
    # Python imports a module once. Under one name for every version of the loader, a model would
    # get that of whichever model the process had opened first.
    source = Path(model_loader.__file__).read_bytes()
    loader = f"rollyard_model_{zlib.crc32(source):08x}"
    (code / f"{loader}.py").write_bytes(source)
    bundle = code / model_loader.BUNDLE
    with zipfile.ZipFile(bundle, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for file in sorted(_PACKAGE.rglob("*.py")):
            archive.write(file, "rollyard" / file.relative_to(_PACKAGE))
    model = Model(
        # Without one, MLflow would drop the params of `predict`.
        signature=_signature(description, spaces[1] if spaces else None),
        metadata={"observation_space": f"{spaces[0]!s:.2000}"} if spaces else None,
    )
    mlflow.pyfunc.add_to_model(
        model, loader, code=_CODE_DIR, conda_env="conda.yaml", python_env="python_env.yaml"
    )
    model.save(str(folder / "MLmodel"))
    _write_environments(folder, _requirements(policy_dir))
    shutil.copytree(policy_dir, folder, dirs_exist_ok=True)


def _write_environments(folder: Path, requirements: list[str]) -> None:
    """The three files from which MLflow builds an environment to serve the model in."""
    python = platform.python_version()
    conda = {
        "name": "mlflow-env",
        "channels": ["conda-forge"],
        "dependencies": [f"python={python}", "pip", {"pip": requirements}],
    }
    virtual = {
        "python": python,
        "build_dependencies": ["pip", "setuptools", "wheel"],
        "dependencies": ["-r requirements.txt"],
    }
    (folder / "requirements.txt").write_text("\n".join(requirements))
    (folder / "conda.yaml").write_text(yaml_text.dump(conda))
    (folder / "python_env.yaml").write_text(yaml_text.dump(virtual))


def _signature(description: dict[str, Any], actions: object) -> ModelSignature:
    """A signature without a schema of inputs, since the policy checks its inputs itself.

    Under a tensor schema MLflow refuses lists and float64, and under a schema of columns it drops
    surplus ones without a word.
    """
    outputs = None
    if isinstance(actions, Leaf):
        outputs = Schema([TensorSpec(np.dtype(actions.dtype), (-1, *(actions.shape or ())))])
    sample = ParamSpec("sample", "boolean", description.get("sampled", False))
    params = ParamSchema([sample, ParamSpec("seed", "long", -1)])
    return ModelSignature(outputs=outputs, params=params)


def _requirements(policy_dir: Path) -> list[str]:
    """The packages that the policy and its saved source import, at the installed versions."""
    names = set(_REQUIRED)
    # A team has a folder for each of its policies.
    for file in policy_dir.rglob(DESCRIPTION_FILE):
        description = json.loads(file.read_bytes())
        if description.get("kind") == "language":
            names |= {"torch", "transformers", "peft"}
        network = description.get("network", {})
        if network.get("kind") == "torch":
            names.add("torch")
        if network.get("kind") == "muzero":
            names.add("numba")
        references = [network.get("settings", {}).get("custom")]
        references += [option.get("rule") for option in description.get("options", ())]
        if not (modules := {each.partition(":")[0] for each in references if each}):
            continue
        for source in file.parent.glob(f"**/{SOURCE_DIR}/**/*.py"):
            modules.update(names_imported(source.read_bytes(), None))
        offered = packages_distributions()
        names |= {name for module in modules for name in offered.get(module.partition(".")[0], ())}
        if any(module.startswith("rollyard") for module in modules):
            names.add("numba")
    return [f"mlflow=={mlflow.__version__}"] + [
        f"{'ray[rllib]' if name == 'ray' else name}=={version(name).partition('+')[0]}"
        for name in sorted(names - {"rollyard"})
    ]
