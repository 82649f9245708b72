"""Real samples for the archive benchmark: a small model's replies at temperature 1, made once and then cached."""

import itertools
import random
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa

from rollbook.infra.hosts import cache_folder
from rollbook.schemas import samples
from rollbook.schemas.samples import Group, MaskSpan, Sample, VersionSpan

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES, NEW_TOKENS, PROMPTS_AT_ONCE = 8, 256, 8
FOLDER = cache_folder() / "generated-text"
_THINGS = ["apples", "tickets", "bricks", "stamps", "litres of paint", "chairs", "eggs", "books"]
_PROBLEMS = [
    "A shop has {a} {thing} and sells {b} of them each day. How many are left after {c} days?",
    "{a} {thing} are shared among {c} teams, and each team then buys {b} more. How many has each team?",
    "{thing} cost ${b} each, with {c}% off for more than ten. What do {a} of them cost?",
    "A van carries {b} {thing} a trip and makes {c} trips an hour. How long does it take to move {a}?",
    "Mia has {c} times as many {thing} as Omar, and together they have {a}. Omar gives away {b}. How many has he now?",
    "The stock of {thing} grows by {c}% a year from {a}. When does it first pass {a} + {b}?",
]


def load() -> tuple[list[Group], Path]:
    """The groups, and their tokenizer's file."""
    if not (path := FOLDER / "groups-1.arrow").exists():
        print("Generating text, once, in a few minutes", file=sys.stderr)
        rows = samples.lay_out(list(_generate()))
        with pa.ipc.new_file(staged := FOLDER / "staged", samples.SCHEMA) as writer:
            writer.write_batch(rows)
        staged.replace(path)
    return samples.from_arrow(pa.ipc.open_file(path).get_batch(0)), FOLDER / "tokenizer.json"


def _generate():
    import msgspec
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LogitsProcessor

    class Draw(LogitsProcessor):
        """Samples, and keeps only the chosen tokens' logprobs."""

        def __init__(self):
            self.logprobs = []

        def __call__(self, ids, logits):
            logprobs = logits.log_softmax(-1)
            chosen = torch.searchsorted(logprobs.exp().cumsum(-1), torch.rand(len(ids), 1)).clamp(
                max=logits.shape[1] - 1
            )
            self.logprobs.append(logprobs.gather(1, chosen))
            return torch.full_like(logits, -torch.inf).scatter(1, chosen, 0)

    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model, rng = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), random.Random(0)
    tokenizer.save_pretrained(FOLDER)
    torch.manual_seed(0)
    questions = [
        problem.format(thing=thing, a=rng.randint(100, 999), b=rng.randint(5, 40), c=rng.randint(2, 9))
        + " Think step by step."
        for problem, thing in itertools.product(_PROBLEMS, _THINGS)
    ]
    for start in range(0, len(questions), PROMPTS_AT_ONCE):
        asked = questions[start : start + PROMPTS_AT_ONCE]
        chats = [[{"role": "user", "content": question}] for question in asked for _ in range(SAMPLES)]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, logits_processor=[draw := Draw()])
        replies, logprobs = ids[:, inputs["input_ids"].shape[1] :].int().numpy(), torch.cat(draw.logprobs, 1).numpy()
        for number, question in enumerate(asked):
            made = []
            for index, row in enumerate(range(number * SAMPLES, (number + 1) * SAMPLES)):
                ends = np.flatnonzero(replies[row] == tokenizer.eos_token_id)
                size = int(ends[0]) + 1 if len(ends) else len(replies[row])
                tokens, spans = replies[row, :size], ([VersionSpan(0, 0, size)], [MaskSpan(True, size)])
                text, end = tokenizer.decode(tokens, skip_special_tokens=True), "stop" if len(ends) else "length"
                made.append(
                    Sample(index, rng.getrandbits(63), tokens, logprobs[row, :size], *spans, end, size % 2, text)
                )
            prompt = inputs["input_ids"][row][inputs["attention_mask"][row] == 1].int().numpy()
            yield Group("", prompt, made, msgspec.json.encode(question).decode(), str(rng.randint(1, 999)))
