"""Reading what Stable-Baselines3 has saved. Nothing in its files is run as code."""

import base64
import io
import json
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

from rollyard.core.errors import InputError

_MAX_BYTES = 2**30
_PICKLE_KEY, _VERSION_FILE = ":serialized:", "_stable_baselines3_version"
# What a pickled array is made of. Every other name in a pickle becomes a `_Placeholder`.
_ARRAY_PARTS = re.compile(
    r"numpy\.(ndarray|dtype)|numpy\._?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer)"
    r"|collections\.OrderedDict"
)


class SavedModel:
    """`attributes` are the algorithm object's, some still pickled. `weights` are its policy's."""

    def __init__(self, file: Path) -> None:
        import torch

        self.file = file
        try:
            with zipfile.ZipFile(file) as archive:
                names = {"data", "policy.pth", _VERSION_FILE} & set(archive.namelist())
                if any(archive.getinfo(name).file_size > _MAX_BYTES for name in names):
                    raise ValueError("it unpacks to more than 1 GiB")
                self.attributes: dict[str, Any] = dict(json.loads(archive.read("data")))
                stream = io.BytesIO(archive.read("policy.pth"))
                version = archive.read(_VERSION_FILE) if _VERSION_FILE in names else b"0"
            self.version = version.decode()
            tensors = torch.load(stream, map_location="cpu", weights_only=True)
            self.weights = {name: tensor.double().numpy() for name, tensor in tensors.items()}
        except Exception as error:  # which one depends on the byte that is wrong
            reason = str(error).partition("\n")[0]
            raise InputError(
                f"{file} is not a whole Stable-Baselines3 model ({reason:.200}). "
                "Give the .zip that `model.save` wrote."
            ) from None

    def get(self, key: str) -> Any:
        """An attribute, or None where it was not saved."""
        value = self.attributes.get(key)
        if isinstance(value, dict) and _PICKLE_KEY in value:
            return unpickled(base64.b64decode(value[_PICKLE_KEY]), self.file)
        return value

    def require(self, key: str) -> Any:
        if key not in self.attributes:
            raise InputError(
                f"{self.file} lacks {key}, so how it acts is not known. Save the model again, "
                "without that in `exclude`."
            )
        return self.get(key)

    @property
    def steps(self) -> int:
        return int(self.get("num_timesteps") or 0)


class _Placeholder:
    """A stand-in for any class or function, which only keeps its arguments and its state."""

    _arguments: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._arguments = arguments

    def __call__(self, *arguments: Any, **keywords: Any) -> "_Placeholder":
        return _Placeholder()

    def __setitem__(self, key: Any, value: Any) -> None:
        """A pickle fills a subclass of dict in this way."""

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


def name_of(pickled: Any) -> str:
    """A pickled class as module.Name. One that a script or a function defined has no module."""
    if isinstance(pickled, type):
        return pickled.__name__
    arguments = getattr(pickled, "_arguments", ())
    return next((each for each in arguments if isinstance(each, str)), "an unnamed function")


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if _ARRAY_PARTS.fullmatch(f"{module}.{name}"):
            return super().find_class(module.replace("numpy.core", "numpy._core"), name)
        return type(f"{module}.{name}", (_Placeholder,), {})


def unpickled(content: bytes, file: Path) -> Any:
    try:
        return _ArraysOnly(io.BytesIO(content)).load()
    except Exception as error:  # which one depends on the byte that is wrong
        raise InputError(f"{file} is damaged ({error!r:.200}). Copy it again.") from None
