# Qwen3-8B improves a strategy for MLGym's iterated prisoner's dilemma, in a container for each episode.
# Every generator's node needs the `mlgym` package, its data and Docker. It is sized for 8 GPUs of 80 GiB.
# No result has been measured, and it has not run against MLGym itself.
model: Qwen/Qwen3-8B
output: runs/mlgym
env:
  type: gym
  code: mlgym_task.py:MlGymTask
  options: {task: tasks/prisonersDilemma.yaml, metric: Score, max_steps: 15}
  max_turns: 16
  block_timeout: 1800
  episode_timeout: 7200
sampling: {max_tokens: 1024}
train: {steps: 100, groups_per_step: 4, group_size: 8, lr: 1.0e-6}
eval: {tasks: 8}
generators: {max_context: 32768, max_episodes: 16}
