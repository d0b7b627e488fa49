# SmolLM2-135M learns to use an OpenEnv server's hints: one of nine numbers, in three guesses.
# Expect the held-out success rate, reward/env/solved, to rise from 0 to about 0.64, or 0.76 with train.max_staleness=0.
# Without the hints, at most 0.33 can be reached.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/guess
env:
  server: guess
  system_prompt: Reply with a number only.
  observation_fields: [text]
  observation_rewards: {solved: {weight: 0, over: max}} # Only logged, as the success rate.
  max_turns: 3
sampling: {temperature: 1.0, max_tokens: 5}
train: {steps: 80, groups_per_step: 4, group_size: 8, max_staleness: 2, lr: 1.0e-5, max_grad_norm: 1.0}
eval: {every: 20, tasks: 108, sampling: {temperature: 0}}
checkpoint: {every: 20, keep: 1}
learner: {micro_batch_tokens: 512}
