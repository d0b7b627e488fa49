# SmolLM2-135M learns the quickstart's sums from a teacher, the quickstart's own result. Run that recipe first.
# The server's reward is only reported.
# Expect the held-out reward to rise from 0 to about the teacher's, 0.6 or more.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/distill
env:
  type: openenv
  server: sums
  system_prompt: Reply with a number only. Do not use any words.
  max_turns: 2
loss: {type: distill}
teacher: {model: runs/quickstart/model}
sampling: {temperature: 1.0, max_tokens: 4}
train: {steps: 16, groups_per_step: 6, group_size: 6, max_staleness: 1, lr: 2.0e-5, max_grad_norm: 1.0}
eval: {every: 4, tasks: 48, sampling: {temperature: 0}}
checkpoint: {keep: 1, keep_best: false}
learner: {micro_batch_tokens: 512}
