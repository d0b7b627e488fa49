# 16 GPUs of 80 GiB on two nodes: the learner fills one, and 4 generators of 2 GPUs each the other.
# Set `output` to a folder that the head and the learner's node share, or to an s3:// or gs:// URI.
# No result has been measured. Not yet run on a GPU: try it with `rlray check 2nodes --smoke` first.
model: Qwen/Qwen2.5-14B-Instruct
output: runs/2nodes
env:
  path: hf://datasets/openai/gsm8k/main/train
  holdout: 0.05
  prompt_column: question
  system_prompt: Work through the problem step by step, and put the final number in \boxed{}.
  reward: gsm8k
sampling: {temperature: 1.0, max_tokens: 1024}
train: {steps: 200, groups_per_step: 128, group_size: 8, max_staleness: 2, lr: 1.0e-6, max_grad_norm: 1.0}
eval: {every: 20, tasks: 256, sampling: {temperature: 0}}
checkpoint: {every: 20}
generators: {count: 4, gpus: 2, max_context: 4096, max_episodes: 512, batching: {max_size: 512}}
learner: {workers: 8, gpus: 1, micro_batch_tokens: 8192, activation_checkpointing: true}
