# gpt-oss-20b learns competition problems through a LoRA adapter, on 4 GPUs of 80 GiB.
# Its MXFP4 experts are dequantized, and each generator keeps the base in host memory.
# No result has been measured. Not yet run on a GPU: try it with `rlray check gpt_oss_lora --smoke` first.
model: openai/gpt-oss-20b
output: runs/gpt_oss_lora
env:
  path: hf://datasets/open-r1/DAPO-Math-17k-Processed/en/train
  holdout: 0.02
  system_prompt: Work through the problem step by step, and put the final answer in \boxed{}.
  reward: {function: math, options: {column: solution}}
  reward_workers: 4
  episode_timeout: 7200
chat: {arguments: {reasoning_effort: medium}}
sampling: {temperature: 1.0, max_tokens: 8192}
train: {steps: 300, groups_per_step: 32, group_size: 8, max_staleness: 4, lr: 1.0e-5}
lora: {rank: 16}
eval: {every: 20, tasks: 256}
checkpoint: {every: 20}
generators: {count: auto, max_context: 10240}
weights: {kv_cache: keep}
