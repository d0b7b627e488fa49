# One node of 8 GPUs of 80 GiB: 4 learner ranks, and a generator on each of the other 4.
# No result has been measured. Not yet run on a GPU: try it with `rlray check 8gpus --smoke` first.
model: Qwen/Qwen2.5-7B-Instruct
output: runs/8gpus
env:
  path: hf://datasets/openai/gsm8k/main/train
  holdout: 0.05
  prompt_column: question
  system_prompt: Work through the problem step by step, and put the final number in \boxed{}.
  reward: gsm8k
sampling: {temperature: 1.0, max_tokens: 1024}
train: {steps: 200, groups_per_step: 64, group_size: 8, max_staleness: 2, lr: 1.0e-6, max_grad_norm: 1.0}
eval: {every: 20, tasks: 256, sampling: {temperature: 0}}
checkpoint: {every: 20}
generators: {count: 4, gpus: 1, max_context: 4096, batching: {max_size: 256}}
learner: {workers: 4, gpus: 1, micro_batch_tokens: 8192, activation_checkpointing: true}
