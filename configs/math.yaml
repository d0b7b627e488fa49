# Competition math (Hendrycks et al. 2021), on the GPUs that there are. No result has been measured.
# It needs 1 GPU of 40 GiB, or 2 GPUs of 24 GiB.
#   Local files:  env.path=train.jsonl, with the columns `problem` and `answer`
#   Synchronous:  train.max_staleness=0
model: Qwen/Qwen2.5-1.5B-Instruct
output: runs/math
env:
  path: hf://datasets/nlile/hendrycks-MATH-benchmark/train
  holdout: 0.04
  prompt_column: problem
  system_prompt: Work through the problem step by step, and put the final answer in \boxed{}.
  reward: math
  reward_workers: 4
sampling: {temperature: 1.0, max_tokens: 2048}
train: {steps: 300, groups_per_step: 32, group_size: 8, max_staleness: 2, lr: 1.0e-6, max_grad_norm: 1.0}
eval: {every: 25, tasks: 480, sampling: {temperature: 0}}
checkpoint: {every: 25}
generators: {count: auto}
