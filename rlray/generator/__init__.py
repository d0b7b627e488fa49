"""The generator, which turns leased tasks into scored groups of trajectories.

One trajectory passes through these, from the outside in:

    Generator           loop.py          takes leases and weights from the buffer
    GroupRunner         group_runner.py  runs a lease's episodes, retries those that fail, and has the group scored
    EnvRunner           env_runner.py    gives an episode its environment, its tools and its deadline
    run_env_episode     episode.py       alternates model and Env (or run_agent_episode, in agent.py)
    EpisodeRecorder     recorder.py      renders each prompt, samples the reply, and records the tokens
"""
