"""Running a Transformers model: loading it, adapting it, packing its input and sampling from it."""

from importlib.util import find_spec

from rollyard.core.errors import InputError

if not (find_spec("transformers") and find_spec("peft")):
    raise InputError("A language model needs an extra: pip install 'rollyard[language]'")
