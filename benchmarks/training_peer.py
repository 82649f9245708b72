"""TRL's side of `training.py`, which runs it as `training_peer.py JOB OUT`."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

from rollbook.consumers.models import cpu
from rollbook.consumers.rewards import maths

sys.path.append(os.environ.get("REWARD_PEERS", str(Path(sys.prefix, "peers"))))
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def main(job: dict, scratch: str) -> dict:
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    cpu.keep_freed_memory()  # a user of TRL can have this too, through glibc's environment variables
    config, found = job["config"], {"ends": [], "rewards": [], "tokens": 0}
    tokenizer, grade = AutoTokenizer.from_pretrained(config["model"]), getattr(maths, config["reward.name"])
    given = [prompt["prompt_tokens"] for prompt in job["prompts"]]
    texts = [tokenizer.decode(tokens) for tokens in given]
    if tokenizer(texts)["input_ids"] != given:
        sys.exit("TRL would not get the same prompt tokens from this model's tokenizer")

    def reward(completions: list[str], completion_ids: list[list[int]], label: list[str], **_: object) -> list[float]:
        found["rewards"].append([grade(text, json.loads(it)) for text, it in zip(completions, label, strict=True)])
        found["tokens"] += sum(map(len, completion_ids))
        return found["rewards"][-1]

    class Stopwatch(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            found["ends"].append(time.time())
            print(f"TRL step {len(found['ends'])} at {time.strftime('%X')}", flush=True)

    settings = GRPOConfig(
        scratch,
        seed=config["seed"],
        max_steps=config["train.steps"],
        per_device_train_batch_size=config["train.groups"] * config["rollout.samples"],
        num_generations=config["rollout.samples"],
        max_completion_length=config["rollout.max_new_tokens"],
        temperature=config["rollout.temperature"],
        top_p=config["rollout.top_p"],
        learning_rate=config["train.learning_rate"],
        lr_scheduler_type="constant",
        weight_decay=config["train.weight_decay"],
        max_grad_norm=config["train.max_gradient_norm"],
        loss_type="dapo",  # TRL's name for GRPO averaged over the batch's tokens, as ours is
        beta=0.0,
        shuffle_dataset=False,
        model_init_kwargs={"dtype": "float32"},
        bf16=config["train.precision"] == "bfloat16",
        use_cpu=True,
        # Nothing that costs time and that it can do without.
        optim="adamw_torch_fused",
        activation_checkpointing=False,
        pad_to_multiple_of=None,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = Dataset.from_dict({"prompt": texts, "label": [prompt["label"] for prompt in job["prompts"]]})
    GRPOTrainer(config["model"], reward, settings, rows, callbacks=[Stopwatch()]).train()
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(sys.argv[2]).write_text(json.dumps(main(json.loads(Path(sys.argv[1]).read_text()), folder)))
