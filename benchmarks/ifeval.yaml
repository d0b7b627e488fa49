# A result on public data that 2 cores can reach: GRPO on 60% of the IFEval prompts (Zhou et al. 2023).
# docs/performance.md has the commands and the figures.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/ifeval-135m
env:
  path: hf://datasets/google/IFEval/train
  holdout: 0.4
  reward: {function: ifeval, options: {part: instruction_strict}}
sampling: {max_tokens: 128}
train: {steps: 40, groups_per_step: 4, group_size: 8, lr: 2.0e-5, max_grad_norm: 1.0}
eval: {tasks: 256, sampling: {temperature: 0}}
