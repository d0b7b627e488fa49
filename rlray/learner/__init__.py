"""From a batch of groups to the next weight version."""
