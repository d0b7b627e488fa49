# Grade-school math (Cobbe et al. 2021), on the GPUs that there are. No result has been measured.
# It needs 1 GPU of 40 GiB, or 2 GPUs of 24 GiB.
#   Local files:  env.path=train.jsonl, with the columns `question` and `answer`
#   Test split:   env.holdout=0 env.eval_path=hf://datasets/openai/gsm8k/main/test
#   Synchronous:  train.max_staleness=0
model: Qwen/Qwen2.5-1.5B-Instruct
output: runs/gsm8k
env:
  path: hf://datasets/openai/gsm8k/main/train
  holdout: 0.05
  prompt_column: question
  system_prompt: Work through the problem step by step, and put the final number in \boxed{}.
  reward: gsm8k
sampling: {temperature: 1.0, max_tokens: 512}
train: {steps: 200, groups_per_step: 32, group_size: 8, max_staleness: 2, lr: 1.0e-6, max_grad_norm: 1.0}
eval: {every: 20, tasks: 256, sampling: {temperature: 0}}
checkpoint: {every: 20}
generators: {count: auto}
