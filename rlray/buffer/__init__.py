"""The buffer: it leases tasks to generators, holds their groups for the learner, and records what was trained."""
