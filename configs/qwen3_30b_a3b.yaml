# Qwen3-30B-A3B, a mixture of experts, thinks about competition problems, on 32 GPUs of 80 GiB.
# Set `output` to a folder that the nodes share, or to an s3:// or gs:// URI.
# No result has been measured. Not yet run on a GPU: try it with `rlray check qwen3_30b_a3b --smoke` first.
model: Qwen/Qwen3-30B-A3B
output: runs/qwen3_30b_a3b
env:
  path: hf://datasets/open-r1/DAPO-Math-17k-Processed/en/train
  holdout: 0.02
  system_prompt: Work through the problem step by step, and put the final answer in \boxed{}.
  reward: {function: math, options: {column: solution}}
  reward_workers: 4
  episode_timeout: 7200
sampling: {temperature: 1.0, max_tokens: 16384}
train: {steps: 300, groups_per_step: 64, group_size: 16, max_staleness: 4, lr: 1.0e-6}
eval: {every: 20, tasks: 256}
checkpoint: {every: 20}
generators: {count: auto, max_context: 18432}
weights: {kv_cache: keep}
