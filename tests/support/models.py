"""Tiny models with random weights, made on the spot."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from rollbook.consumers.models import loading
from rollbook.consumers.models.conversion import from_torch

EOS, VOCABULARY = 0, 258
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}{% if m.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}"
    "<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>{% endif %}"
)
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = _SIZES | {"intermediate_size": 64, "num_key_value_heads": 2, "max_position_embeddings": 512}
ARCHITECTURES = {
    "llama": _LLAMA | {"tie_word_embeddings": True},
    "qwen3": _LLAMA | {"head_dim": 8},
    "mistral": _LLAMA | {"sliding_window": 4},
    "gemma3_text": _LLAMA
    | {"head_dim": 8, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "mixtral": _LLAMA | {"num_local_experts": 3, "num_experts_per_tok": 2},
    "gpt2": _SIZES,
    "gpt_neox": _SIZES | {"intermediate_size": 64},
    "opt": _SIZES | {"ffn_dim": 64, "word_embed_proj_dim": 32},
    "bloom": _SIZES,
    "mpt": _SIZES,
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "lfm2": _LLAMA | {"layer_types": ["conv", "full_attention"]},
}


def make_tokenizer():
    vocabulary = {token: id for id, token in enumerate(["</s>", "<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", bos_token="<s>", chat_template=TEMPLATE
    )


def make_model(folder, kind="llama", seed=0, dtype=torch.bfloat16):
    torch.manual_seed(seed)
    ids = {"vocab_size": VOCABULARY, "eos_token_id": EOS, "bos_token_id": 1, "pad_token_id": None}
    config = AutoConfig.for_model(kind, **ARCHITECTURES[kind], **ids)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():  # large enough for position and context to matter
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.to(dtype).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def weights_of(folder):
    return {name: from_torch(tensor) for name, tensor in loading.read_source(folder, "auto").items()}


@torch.no_grad()
def reference_logprobs(folder, prompt, tokens, temperature=1.0):
    """From transformers alone, with no batch, no padding and no cache."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    logits = model(input_ids=torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
    return torch.log_softmax(logits / temperature, -1)[range(len(tokens)), list(tokens)].tolist()
