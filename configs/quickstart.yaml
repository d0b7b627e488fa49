# SmolLM2-135M learns to answer sums, against a small OpenEnv server that rlray launches.
# Expect the held-out reward to rise from 0 to about 0.7, give or take 0.15.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/quickstart
seed: 0
env:
  type: openenv
  server: sums
  # Long enough for a prompt to fill one 32-token block, the least that vLLM caches on CPU.
  system_prompt: Reply with a number only. Do not use any words.
  max_turns: 2
sampling: {temperature: 1.0, max_tokens: 4}
train: {steps: 26, groups_per_step: 6, group_size: 6, max_staleness: 1, lr: 2.0e-5, max_grad_norm: 1.0}
eval: {every: 13, tasks: 48, sampling: {temperature: 0}}
checkpoint: {every: 13, keep: 1}
learner: {micro_batch_tokens: 512}
