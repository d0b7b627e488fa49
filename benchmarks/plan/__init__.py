"""The learner's peak memory as `rlray plan` gives it, against the learner itself."""
