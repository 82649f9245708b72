"""The rollout worker: leases tasks, generates, scores and publishes groups."""
