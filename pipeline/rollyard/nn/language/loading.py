"""Opening a model from the Hugging Face Hub or a folder."""

import contextlib
import hashlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import safetensors
import torch
import transformers
from torch import nn

from rollyard.config.places import local_path
from rollyard.core.errors import InputError
from rollyard.core.variables import HUB_NO_TELEMETRY, variables_set

# A "trained scorer" is a classifier or a reward model as it is. A "scorer" gets one new output.
Purpose = Literal["generator", "scorer", "trained scorer"]

CPU = torch.device("cpu")
_SAMPLED_NUMBERS = 4096  # of each tensor, for a fingerprint
# A model is loaded once for all who use it in this process, and none of them changes it.
_LOADED: weakref.WeakValueDictionary[Any, nn.Module] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Source:
    """`name` is a model's name on the Hub or an `anchored_path`, and `key` its setting.

    `chat_template` is the text of one that takes the place of the tokenizer's own.
    """

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    key: str = field(default="model", compare=False)
    chat_template: str | None = field(default=None, compare=False, repr=False)

    @property
    def folder(self) -> Path | None:
        return path if (path := local_path(self.name)).is_absolute() else None


def load_config(source: Source) -> Any:
    return _from_pretrained(transformers.AutoConfig, source)


def load_tokenizer(source: Source) -> Any:
    tokenizer = _from_pretrained(transformers.AutoTokenizer, source)
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # as Transformers makes from no files
        raise InputError(
            f"{source.key}: {source.name} has no tokenizer. Add it with its `save_pretrained`."
        )
    if source.chat_template is not None:
        tokenizer.chat_template = source.chat_template
    return tokenizer


def stop_tokens(source: Source, config: Any) -> list[int]:
    """Those at which the model ends a text, which may be others than the tokenizer's."""
    settings = transformers.GenerationConfig.from_model_config(config)
    if file_of(source, "generation_config.json"):
        settings = _from_pretrained(transformers.GenerationConfig, source)
    own = settings.eos_token_id
    return [token for token in (own if isinstance(own, list) else [own]) if token is not None]


def file_of(source: Source, name: str) -> Path | None:
    """One of a model's files, if it has that."""
    location, revision = (source.folder, None) if source.folder else (source.name, source.revision)
    with quietly(), variables_set(HUB_NO_TELEMETRY), contextlib.suppress(OSError):
        return Path(transformers.utils.cached_file(location, name, revision=revision))
    return None


def load_multimodal(source: Source) -> Any:
    """The whole of a model that also reads images, of which `load_module` gives only the text's."""
    kind = transformers.AutoModelForImageTextToText
    return _from_pretrained(kind, source, dtype=torch.float32).requires_grad_(False)


def is_multimodal(config: Any) -> bool:
    names = transformers.models.auto.modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return names.get(config.model_type) in (config.architectures or ())


def current_revision(source: Source) -> str | None:
    """The commit that a name on the Hub stands for today. Its cache has a folder for each."""
    if source.folder is not None:
        return None
    with _explained(source):
        file = transformers.utils.cached_file(source.name, "config.json", revision=source.revision)
    return Path(file).parent.name


def model_class(source: Source, config: Any, purpose: Purpose) -> Any:
    """Transformers would load any model as any kind, with random weights for what it lacks."""
    saved_as = (config.architectures or [""])[0]
    is_scorer = saved_as.endswith("ForSequenceClassification")
    if purpose == "trained scorer" and not is_scorer:
        raise InputError(
            f"{source.key}: {source.name} is neither a classifier nor a reward model. Train one "
            "with algorithm: reward_model, or name this model as a judge."
        )
    if purpose != "generator":
        return transformers.AutoModelForSequenceClassification
    if is_scorer or saved_as.endswith("ForMaskedLM"):
        raise InputError(f"{source.key}: {source.name} is a {saved_as}, which generates no text.")
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if is_multimodal(config) and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def load_module(
    source: Source, purpose: Purpose, device: torch.device = CPU, dtype: Any = torch.float32
) -> Any:
    """A frozen module with dropout off. With dropout, equal models would have a KL above zero."""
    files = sorted(source.folder.glob("*")) if source.folder else []
    key = source, purpose, device, dtype, tuple(file.lstat().st_mtime_ns for file in files)
    if (module := _LOADED.get(key)) is None:
        module = _LOADED[key] = _load(source, purpose, dtype).to(device)
    return module


def fingerprint(module: Any) -> str:
    """Tells one model's weights from another's, whichever precision they were loaded in."""
    digest = hashlib.sha256()
    for weights in module.base_model.parameters():
        flat = weights.detach().flatten()
        sample = flat[:: len(flat) // _SAMPLED_NUMBERS + 1].bfloat16().float()
        digest.update(sample.numpy(force=True).tobytes())
    return digest.hexdigest()[:16]


def _load(source: Source, purpose: Purpose, dtype: Any) -> Any:
    kind = model_class(source, config := load_config(source), purpose)
    settings: dict[str, Any] = {"dtype": dtype, "output_loading_info": True}
    if purpose == "scorer":
        config.num_labels, config.problem_type = 1, None
        settings["ignore_mismatched_sizes"] = True
    with torch.random.fork_rng(devices=[]):  # a new head is the same at every loading
        torch.default_generator.manual_seed(0)
        module, report = _from_pretrained(kind, source, config=config, **settings)
    new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    if new and purpose != "scorer":
        raise InputError(
            f"{source.key}: {source.name} has no weights for {min(new)}, so it is not a whole "
            f"{type(module).__name__}. Name a model that was saved as one."
        )
    module.requires_grad_(False).eval()
    for name, weights in module.named_parameters():
        if name in new and len(weights) == 1:  # a new reward model starts with no preference
            weights.zero_()
    return module


def _from_pretrained(kind: Any, source: Source, **settings: Any) -> Any:
    name, revision = (source.folder, None) if source.folder else (source.name, source.revision)
    with _explained(source):
        return kind.from_pretrained(
            name, revision=revision, trust_remote_code=source.trust_remote_code, **settings
        )


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without the progress bars and the reports of Transformers. A download keeps its own bar."""
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


@contextlib.contextmanager
def _explained(source: Source) -> Iterator[None]:
    if source.folder is not None and not (source.folder / "config.json").is_file():
        raise InputError(
            f"{source.key}: there is no model in {source.folder}. Name a run that has finished, a "
            "folder that `save_pretrained` wrote, or a model on the Hugging Face Hub."
        )
    try:
        with quietly(), variables_set(HUB_NO_TELEMETRY):
            yield
    except (OSError, ValueError, ImportError, safetensors.SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{source.key}: {source.name} comes with code of its own, which was not run. If "
                "you have read that code and trust it, set trust_remote_code to true."
            ) from None
        where = "" if source.folder else " It is no folder here, so it was looked for on the Hub."
        reason = " ".join(str(error).split())
        raise InputError(f"{source.key}: cannot load {source.name}.{where} {reason:.400}") from None
