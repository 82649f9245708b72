"""The model that a run starts from: finding it, and what the other roles must know of it."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import huggingface_hub
import msgspec
import xxhash

from rollbook.infra.store import map_file
from rollbook.schemas.config.prompts import PromptsConfig
from rollbook.schemas.errors import InputError, describe
from rollbook.schemas.manifest import Manifest, ModelFacts

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

_SUFFIXES = (".json", ".safetensors", ".txt", ".jinja", ".model")


class _Saved(msgspec.Struct):
    tokenizer_class: str


def locate(name: str, key: str = "model") -> Path:
    """The model's folder. A name on the Hugging Face hub is downloaded, unless it is in the cache."""
    if Path(name).is_absolute():
        if not Path(name).is_dir():
            raise InputError(f"config key {key}: there is no folder {name}")
        return Path(name)
    try:
        patterns = [f"*{suffix}" for suffix in _SUFFIXES]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise InputError(f"config key {key}: {name} is not a folder and cannot be fetched: {describe(error)}") from None


def find(manifest: Manifest) -> Path:
    """A run's first weights, on a host that need not be the one that made the run."""
    folder = Path(manifest.model.source)
    if not folder.is_dir() and Path(manifest.config.model).is_absolute():
        raise InputError(f"config key model: the trainer's host, {socket.gethostname()}, has no folder {folder}")
    folder = folder if folder.is_dir() else locate(manifest.config.model)
    if fingerprint(folder) != manifest.model.hash:
        raise InputError(f"config key model: {folder} does not hold the model that the run began with")
    return folder


def fingerprint(folder: Path) -> str:
    hash = xxhash.xxh3_128()
    for path in sorted(folder.iterdir()):
        if path.suffix == ".safetensors" or path.name in ("config.json", "tokenizer.json"):
            hash.update(map_file(path))
    return hash.hexdigest()


def load_tokenizer(folder: Path) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return tokenizer


def run_tokenizer(folder: Path) -> "PreTrainedTokenizerBase":
    """The one that `adopt` saved. Its class is known by then, and choosing it again would import torch."""
    import transformers

    saved = folder / "tokenizer_config.json"
    if not saved.is_file():  # Mistral's own format has none
        return load_tokenizer(folder)
    kind = getattr(transformers, msgspec.json.decode(saved.read_bytes(), type=_Saved).tokenizer_class)
    tokenizer: PreTrainedTokenizerBase = kind.from_pretrained(folder, trust_remote_code=False)
    return tokenizer


def set_templates(tokenizer: "PreTrainedTokenizerBase", config: PromptsConfig) -> None:
    try:
        if path := config.chat_template:
            tokenizer.chat_template = Path(path).read_text(encoding="utf-8-sig")
        if path := config.response_template:
            tokenizer.response_template = msgspec.json.decode(Path(path).read_text(encoding="utf-8-sig"), type=dict)
    except (OSError, ValueError) as error:
        raise InputError(f"the template {path} cannot be read: {describe(error)}") from None


def adopt(source: Path, copy: Path, prompts: PromptsConfig | None = None) -> ModelFacts:
    """Check the model, and save all of it but its weights in `copy`, with the templates that `prompts` names."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, GenerationConfig

    if not (source / "config.json").is_file() or not any(source.glob("*.safetensors")):
        raise InputError(f"config key model: {source} must hold config.json and weights as .safetensors")
    with _loading(source):
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        tokenizer = load_tokenizer(source)
        has_own = (source / "generation_config.json").is_file()
        generation = GenerationConfig.from_pretrained(source) if has_own else GenerationConfig.from_model_config(config)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise InputError(f"config key model: {config.model_type} is not a causal language model")
    if not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"config key model: {source} has no tokenizer")
    set_templates(tokenizer, prompts or PromptsConfig())
    config.save_pretrained(copy)
    tokenizer.save_pretrained(copy)
    generation.to_json_file(copy / "generation_config.json")
    ends = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    stops = sorted({token for token in [*ends, tokenizer.eos_token_id] if isinstance(token, int)})
    return _facts(config, str(source), fingerprint(source), stops)


def preview(name: str, prompts: PromptsConfig) -> tuple["PreTrainedTokenizerBase", ModelFacts]:
    """Enough of a model to render prompts for it. No weights are fetched."""
    from transformers import AutoConfig

    place = locate(name) if Path(name).is_absolute() else Path(name)
    with _loading(name):
        config, tokenizer = AutoConfig.from_pretrained(place, trust_remote_code=False), load_tokenizer(place)
    set_templates(tokenizer, prompts)
    return tokenizer, _facts(config, name, "", [])


def _facts(config: "PreTrainedConfig", source: str, hash: str, stops: list[int]) -> ModelFacts:
    text = config.get_text_config()
    context = getattr(text, "max_position_embeddings", None)  # recurrent and ALiBi models have no limit
    return ModelFacts(source, hash, text.vocab_size, context if context and context > 0 else None, stops)


@contextmanager
def _loading(model: Path | str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(f"config key model: {model} cannot be loaded: {describe(error)}") from None
