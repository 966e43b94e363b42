"""Tiny random language models, and data that they can learn. Nothing is downloaded."""

import functools
import itertools
import json
import math
import tempfile
from pathlib import Path

from tests import trials

THINGS = ["film", "book", "meal", "trip", "game", "song", "play", "room"]
OPENINGS = [
    " ".join(words)
    for words in itertools.product(["the", "my", "our", "one"], THINGS, ["was", "is"])
]
CHAT = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
BYTE_CHAT = CHAT.replace("<{{ m.role }}>", "<|{{ m.role }}|>").replace(
    "<assistant>", "<|assistant|>"
)
END = 0
IDS = [[9, 10, 11, 12, 13]]
SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
}
LLAMA_LIKE = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
ARCHITECTURES = {
    "gpt2": {},  # with learned positions, and dropout of 0.1
    "llama": LLAMA_LIKE,
    "gemma2": LLAMA_LIKE | {"sliding_window": 8, "final_logit_softcapping": 3.0},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32},
    "bloom": {},  # with ALiBi, which no mask of ours can stand in for
    "t5": {
        "num_layers": 3,
        "num_decoder_layers": 3,
        "d_ff": 64,
        "d_kv": 8,
        "decoder_start_token_id": END,
    },
    "bert": {"intermediate_size": 64},
}
SAYS_GOOD = "tests.rewards:says_good"
_PROMPTS = [{"prompt": prompt} for prompt in OPENINGS]
_PAIRS = [row | {"chosen": " good good", "rejected": " bad"} for row in _PROMPTS]
_ENDINGS = (" good good", 1), (" bad", 0), (" bad bad", 0), (" dull", 0)
ROWS = {
    **dict.fromkeys(("ppo", "grpo", "rloo"), _PROMPTS),
    **dict.fromkeys(("reward_model", "dpo", "ipo"), _PAIRS),
    "sft": [row | {"completion": " good"} for row in _PROMPTS],
    "ilql": [row | {"completion": c, "reward": r} for row in _PROMPTS for c, r in _ENDINGS],
}


@functools.cache
def tokenizer():
    import tokenizers
    import transformers

    core = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    special = ["<end>", "<unk>", "<user>", "<assistant>", "<system>"]
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=special, show_progress=False)
    core.train_from_iterator([*OPENINGS, " good bad dull yes no"], trainer)
    names = {"eos_token": "<end>", "unk_token": "<unk>", "extra_special_tokens": special[2:]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHAT, **names)


@functools.cache
def tiny(architecture="gpt2", labels=(), seed=0, **changes):
    """The folder of a model. With `labels` it is a classifier. Its padding is its end token."""
    import torch
    import transformers

    settings = SIZES | ARCHITECTURES[architecture] | {"vocab_size": len(tokenizer())}
    settings |= {"bos_token_id": END, "eos_token_id": END, "pad_token_id": END}
    kind = transformers.AutoModelForCausalLM
    if architecture == "t5":
        kind = transformers.AutoModelForSeq2SeqLM
    elif architecture != "bloom":
        settings["max_position_embeddings"] = 64
    if labels:
        kind, settings["id2label"] = (
            transformers.AutoModelForSequenceClassification,
            dict(enumerate(labels)),
        )
    torch.manual_seed(seed)
    folder = tempfile.mkdtemp(dir=Path.home())
    kind.from_config(
        transformers.AutoConfig.for_model(architecture, **settings | changes)
    ).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def byte_tokenizer(template=BYTE_CHAT, tags=(), special=("<|assistant|>",), adds_start=False):
    """It has a token for each byte, and one for each of `tags` and `special`."""
    import tokenizers
    import transformers

    letters = ["<end>", "<start>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({t: at for at, t in enumerate(letters)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens([*letters[:2], *special])
    core.add_tokens(list(tags))
    if adds_start:
        core.post_processor = tokenizers.processors.TemplateProcessing(
            "<start> $A", special_tokens=[("<start>", 1)]
        )
    names = {"eos_token": "<end>", "bos_token": "<start>", "chat_template": template}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **names)


def of_bytes(own=None, ends=(), change=None):
    """The folder of a model for a `byte_tokenizer`, which also stops at `ends`."""
    import torch
    import transformers

    own, folder = own or byte_tokenizer(), tempfile.mkdtemp(dir=Path.home())
    sizes = SIZES | LLAMA_LIKE | {"num_hidden_layers": 1, "vocab_size": len(own)}
    stops = [END, *own.convert_tokens_to_ids(list(ends))]
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(eos_token_id=stops, **sizes))
    if change is not None:
        with torch.no_grad():
            change(model)
    model.save_pretrained(folder)
    own.save_pretrained(folder)
    return folder


def scripted(chain, tags=(), template=BYTE_CHAT, special=("<|assistant|>",)):
    """A model that looks only at the last token. `chain` has the probabilities of the next."""
    own = byte_tokenizer(template, tags, special)

    def script(model):
        for weights in (*model.model.layers.parameters(), model.lm_head.weight):
            weights.zero_()
        model.model.embed_tokens.weight.zero_()
        for place, (token, following) in enumerate(chain.items()):
            model.model.embed_tokens.weight[own.encode(token)[0], place] = 1
            for other, probability in following.items():
                logit = 30 + math.log(probability)
                model.lm_head.weight[own.encode(other)[0], place] = logit / 32**0.5

    return of_bytes(own, change=script)


def written(rows):
    file = Path(tempfile.mkdtemp(dir=Path.home()), "rows.jsonl")
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(file)


def settings_of(algorithm, params=None, rows=None, **settings):
    usual = {"algorithm": algorithm, "steps": 64, "dataset": written(rows or ROWS[algorithm])}
    usual["params"] = {"lr": 0.01, "max_new_tokens": 4, "batch_size": 16, "lora_rank": 4}
    usual["params"] |= params or {}
    usual["evaluation"] = {
        "episodes": 48,
        "periodic_episodes": 6,
        "every": settings.get("steps", 64) // 2,
    }
    usual["evaluation"] |= settings.pop("evaluation", {})
    if algorithm in ("ppo", "grpo", "rloo", "ilql"):
        usual["reward"] = SAYS_GOOD
    return usual | settings


def experiment_of(algorithm, params=None, model=None, **settings):
    """Its reward differs for nearly every completion, so that each update has a gradient."""
    if algorithm in ("ppo", "grpo", "rloo"):
        settings.setdefault("reward", "tests.rewards:by_ids")
    return trials.experiment_of(model or tiny(), **settings_of(algorithm, params, **settings))


def trainer_of(algorithm, params=None, model=None, **settings):
    experiment = experiment_of(algorithm, params, model, **settings)
    return experiment.spec.build_trainer(experiment, None)


def train(algorithm, params=None, model=None, **settings):
    """The result, and the notices of its checks."""
    return trials.train(model or tiny(), **settings_of(algorithm, params, **settings))


def examples_in(file, form, **reading):
    from rollyard.data.language.layouts import RowOptions
    from rollyard.data.language.table import read_table

    given = file if isinstance(file, list) else str(file)
    return list(read_table(given, ["train"], RowOptions(form, **reading)))


def training_cases(dataset):
    return list(filter(None, map(dataset.encoder, map(dataset.table.at, dataset.training_rows))))


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def logits_of(model):
    import torch

    return model(torch.tensor(IDS)).logits.numpy(force=True)


def merged(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def flat(weights):
    import torch

    return torch.cat([weights[name].flatten() for name in sorted(weights)]).numpy()


def greedy_by_transformers(folder, prompts):
    import transformers

    is_causal = not transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    kind = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForSeq2SeqLM
    own, model = transformers.AutoTokenizer.from_pretrained(folder), kind.from_pretrained(folder)
    inputs = own(prompts, return_tensors="pt", padding=True)
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=4)
    new = ids[:, inputs.input_ids.shape[1] :] if is_causal else ids
    return own.batch_decode(new, skip_special_tokens=True)
