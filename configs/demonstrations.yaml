# SmolLM2-135M imitates a few answers to sums, none of them among the quickstart's held-out ones. GRPO can follow:
#   rlray train quickstart model=runs/demonstrations/model output=runs/chain train.steps=13
# Expect the held-out loss to fall from 2.2 to about 0.15, and the quickstart to start at a reward of about 0.7.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/demonstrations
env:
  type: demonstrations
  path: sums_demonstrations.jsonl
  system_prompt: Reply with a number only. Do not use any words.
  holdout: 0.2
train: {epochs: 2, groups_per_step: 8, lr: 2.0e-5, max_grad_norm: 1.0}
checkpoint: {keep: 1}
