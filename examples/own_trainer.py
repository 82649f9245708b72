"""A complete GRPO trainer in plain PyTorch: `python own_trainer.py RUN CHECKPOINT`. Kill it, and run it again.

The run's other roles are daemons: `rollbook serve RUN`, and likewise `produce`, `rollout` and `engine`.
"""

import json
import os
import sys
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save
from transformers import AutoModelForCausalLM

import rollbook

run, checkpoint = rollbook.open(sys.argv[1]), Path(sys.argv[2])
device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(run.config.model, dtype=torch.float32).to(device).eval()
parameters = dict(model.named_parameters())
optimiser = torch.optim.AdamW(parameters.values(), run.config.train.learning_rate, weight_decay=0, fused=True)

with run.trainer() as trainer:
    data = trainer.dataset()
    if checkpoint.exists():
        with safe_open(checkpoint, "pt", device) as file:
            data.load_state_dict(json.loads(file.metadata()["data"]))
            for name, parameter in parameters.items():
                parameter.data.copy_(file.get_tensor(name))
                state = {key: file.get_tensor(f"{name}/{key}") for key in ("step", "exp_avg", "exp_avg_sq")}
                optimiser.state[parameter] = state
    trainer.publish(model, data.step, dtype=torch.bfloat16)

    for share in data:  # after a restart, the recorded batches since the checkpoint come first
        for batch in share.micro_batches:
            batch = batch.to(device)
            ratio = (batch.score(model(**batch.inputs).logits) - batch.logprobs)[batch.loss_mask].exp()
            advantages = batch.advantages[batch.loss_mask]
            loss = -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
            (loss.sum() / share.tokens).backward()
        torch.nn.utils.clip_grad_norm_(parameters.values(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        trainer.publish(model, share.step, dtype=torch.bfloat16)
        print(f"step {share.step}: reward {share.reward:.3f}", flush=True)

        if share.step % run.config.train.checkpoint_every == 0:  # the place in the data is saved with the model
            state = {f"{name}/{key}": it for name, p in parameters.items() for key, it in optimiser.state[p].items()}
            with (staged := checkpoint.with_name(f"{checkpoint.name}.new")).open("wb") as out:
                out.write(save(parameters | state, {"data": json.dumps(data.state_dict())}))
                out.flush()
                os.fsync(out.fileno())
            staged.replace(checkpoint)
