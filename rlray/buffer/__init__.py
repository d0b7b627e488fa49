"""The ledger of tasks and the finished groups that wait for the learner."""
