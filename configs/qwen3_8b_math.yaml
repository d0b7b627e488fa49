# Qwen3-8B thinks for up to 16k tokens about competition problems (DAPO, Yu et al. 2025), on 8 GPUs of 80 GiB.
# No result has been measured. Not yet run on a GPU: try it with `rlray check qwen3_8b_math --smoke` first.
model: Qwen/Qwen3-8B
output: runs/qwen3_8b_math
env:
  path: hf://datasets/open-r1/DAPO-Math-17k-Processed/en/train
  holdout: 0.02
  system_prompt: Work through the problem step by step, and put the final answer in \boxed{}.
  reward: {function: math, options: {column: solution}}
  reward_workers: 4
  episode_timeout: 7200
sampling: {temperature: 1.0, max_tokens: 16384}
train: {steps: 300, groups_per_step: 32, group_size: 8, max_staleness: 4, lr: 1.0e-6}
eval: {every: 20, tasks: 256}
checkpoint: {every: 20}
generators: {count: auto, max_context: 18432}
weights: {kv_cache: keep}
