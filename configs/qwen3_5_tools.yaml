# Qwen3.5-9B solves competition problems with a Python interpreter, in a context of 32k, on 8 GPUs of 80 GiB.
# Install the extra `linear-attention`, and bubblewrap for the interpreter's sandbox.
# No result has been measured. Not yet run on a GPU: try it with `rlray check qwen3_5_tools --smoke` first.
model: Qwen/Qwen3.5-9B
output: runs/qwen3_5_tools
env:
  path: hf://datasets/open-r1/DAPO-Math-17k-Processed/en/train
  holdout: 0.02
  system_prompt: Solve the problem, with Python where it helps, and put the final answer in \boxed{}.
  reward: {function: math, options: {column: solution}}
  reward_workers: 4
  tools: python
  max_tool_turns: 16
  episode_timeout: 7200
sampling: {temperature: 1.0, max_tokens: 8192}
train: {steps: 300, groups_per_step: 32, group_size: 8, max_staleness: 4, lr: 1.0e-6}
eval: {every: 20, tasks: 256}
checkpoint: {every: 20}
generators: {count: auto, max_context: 32768}
weights: {kv_cache: keep}
