"""Consecutive checkpoints from real RL steps: policy gradient with AdamW on fp32 masters. Made once, then cached."""

import os
import random
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "rollbook" / "weight-pairs"
MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "distilgpt2": "distilbert/distilgpt2"}
STEPS, PROMPTS, SAMPLES, NEW_TOKENS = 16, 4, 8, 12


@dataclass(frozen=True)
class Run:
    model: str
    rate: str
    phase: str  # "late" first spreads each master inside its bf16 cell, as a long run does
    dtypes: tuple[str, ...] = ("bfloat16",)

    @property
    def name(self) -> str:
        return f"{self.model}-{self.rate}-{self.phase}"


RUNS = [
    Run("smollm2", "1e-5", "late", ("bfloat16", "float16", "float8_e4m3fn", "float32")),
    Run("smollm2", "1e-6", "early"),
    Run("smollm2", "1e-5", "early"),
    Run("smollm2", "1e-6", "late"),
    *(Run("distilgpt2", rate, phase) for rate in ("1e-5", "1e-6") for phase in ("late", "early")),
]


def pair(run: Run, dtype: str = "bfloat16") -> tuple[Path, Path]:
    """The model folders from before and after the run's last step."""
    folder = CACHE / run.name
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            _make(run, Path(scratch) / "pair")
            (Path(scratch) / "pair").rename(folder)
    return folder / dtype / "old", folder / dtype / "new"


def _make(run: Run, folder: Path) -> None:
    import torch
    from safetensors.torch import save_file

    for step, model in _train(run):
        if side := {STEPS - 1: "old", STEPS: "new"}.get(step):
            for dtype in run.dtypes:
                (folder / dtype / side).mkdir(parents=True)
                published = {name: p.detach().to(getattr(torch, dtype)) for name, p in model.named_parameters()}
                save_file(published, folder / dtype / side / "model.safetensors", {"format": "pt"})


def _train(run: Run) -> Iterator[tuple]:
    import torch
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    problems = random.Random(0)
    source = snapshot_download(MODELS[run.model], allow_patterns=["*.json", "*.txt", "*.jinja", "model.safetensors"])
    tokenizer = AutoTokenizer.from_pretrained(source, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).float().eval()
    if run.phase == "late":
        for master in model.parameters():
            master.data.view(torch.int32).add_(torch.randint(-0x7FFF, 0x8000, master.shape) * (master != 0))
    optimiser = torch.optim.AdamW(model.parameters(), lr=float(run.rate), weight_decay=0.01, fused=True)
    for step in range(1, STEPS + 1):
        terms = [(problems.randint(1, 20), problems.randint(1, 20)) for _ in range(PROMPTS)]
        with torch.autocast("cpu", torch.bfloat16):
            rollout = _sample(model, tokenizer, terms)
        with torch.autocast("cpu", torch.bfloat16):
            loss = _loss(model, *rollout)
        optimiser.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        print(f"{run.name} step {step}: reward {rollout[-1].mean():.2f}, gradient {norm:.2f}", file=sys.stderr)
        yield step, model


def _sample(model, tokenizer, terms: list[tuple[int, int]]) -> tuple:
    """Tokens, their attention mask, the prompts' length, and rewards as prompts by samples."""
    import torch

    texts = [_prompt(tokenizer, f"What is {a} + {b}?") for a, b in terms for _ in range(SAMPLES)]
    prompts = tokenizer(texts, return_tensors="pt", padding=True)
    tokens = model.generate(**prompts, do_sample=True, max_new_tokens=NEW_TOKENS, pad_token_id=tokenizer.pad_token_id)
    start = prompts["input_ids"].shape[1]
    ends = (tokens[:, start:] == tokenizer.eos_token_id).long()
    mask = torch.cat([prompts["attention_mask"], (ends.cumsum(1) == ends).long()], 1)
    replies = tokenizer.batch_decode(tokens[:, start:], skip_special_tokens=True)
    rewards = [_reward(reply, sum(terms[row // SAMPLES])) for row, reply in enumerate(replies)]
    return tokens, mask, start, torch.tensor(rewards).view(PROMPTS, SAMPLES)


def _prompt(tokenizer, question: str) -> str:
    if not tokenizer.chat_template:
        return f"Question: {question}\nAnswer:"
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def _reward(reply: str, answer: int) -> float:
    """A near miss earns part of the reward, so that a model that cannot add still has a gradient."""
    numbers = re.findall(r"[0-9]+", reply)
    return 1 / (1 + abs(int(numbers[-1]) - answer)) if numbers else 0.0


def _loss(model, tokens, mask, start: int, rewards):
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)).view(-1, 1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    kept = tokens.shape[1] - start + 1
    logits = model(tokens, attention_mask=mask, position_ids=positions, logits_to_keep=kept).logits[:, :-1]
    logprobs = logits.float().log_softmax(-1).gather(-1, tokens[:, start:, None])[..., 0]
    return -(advantages * logprobs * mask[:, start:]).sum() / mask[:, start:].sum()


if __name__ == "__main__":
    for each in RUNS:
        print(*pair(each))
