# 1 GPU of 24 GiB or more, shared: the learner gets 65% of its memory and vLLM the rest.
# No result has been measured. Not yet run on a GPU: try it with `rlray check 1gpu --smoke` first.
model: Qwen/Qwen2.5-0.5B-Instruct
output: runs/1gpu
env:
  path: hf://datasets/openai/gsm8k/main/train
  holdout: 0.05
  prompt_column: question
  system_prompt: Work through the problem step by step, and put the final number in \boxed{}.
  reward: gsm8k
sampling: {temperature: 1.0, max_tokens: 512}
train: {steps: 200, groups_per_step: 16, group_size: 8, max_staleness: 2, lr: 1.0e-6, max_grad_norm: 1.0}
eval: {every: 20, tasks: 256, sampling: {temperature: 0}}
checkpoint: {every: 20}
generators: {count: 1, gpus: 0.35, max_context: 2048, batching: {max_size: 128}}
learner: {gpus: 0.65, micro_batch_tokens: 4096, activation_checkpointing: true}
