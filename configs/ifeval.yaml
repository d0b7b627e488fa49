# Verifiable instructions (Zhou et al. 2023), on the GPUs that there are. No result has been measured.
# It needs 1 GPU of 40 GiB, or 2 GPUs of 24 GiB.
# These 541 prompts are the benchmark itself: after training on them, only the held-out share says anything.
#   Local files:  env.path=input_data.jsonl, with the columns `prompt`, `instruction_id_list` and `kwargs`
#   Synchronous:  train.max_staleness=0
model: Qwen/Qwen2.5-1.5B-Instruct
output: runs/ifeval
env:
  path: hf://datasets/google/IFEval/train
  holdout: 0.2
  # The share of instructions met varies within more groups than all-or-nothing does.
  reward: {function: ifeval, options: {part: instruction_strict}}
sampling: {temperature: 1.0, max_tokens: 1024}
train: {steps: 100, groups_per_step: 16, group_size: 8, max_staleness: 2, lr: 1.0e-6, max_grad_norm: 1.0}
eval: {every: 20, tasks: 108, sampling: {temperature: 0}}
checkpoint: {every: 20}
generators: {count: auto}
