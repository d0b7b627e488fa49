# SmolLM2-135M learns the quickstart's sums through sums_agent.py, an ordinary script that uses the `openai` package.
# Expect the held-out reward to rise from 0 to about 0.6.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/agent
seed: 0
env:
  type: command
  command: [python, sums_agent.py]
sampling: {temperature: 1.0, max_tokens: 4}
train: {steps: 20, groups_per_step: 6, group_size: 6, max_staleness: 1, lr: 2.0e-5, max_grad_norm: 1.0}
eval: {every: 20, tasks: 48, sampling: {temperature: 0}}
checkpoint: {every: 20, keep: 1}
learner: {micro_batch_tokens: 512}
