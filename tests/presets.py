"""The presets that learn from rewards. The others need a teacher or demonstrations, and are tested with those."""

from rlray.config import PRESETS, LossConfig

REWARD_PRESETS = {name: keys for name, keys in PRESETS.items() if LossConfig(type=name).compares_rewards}
