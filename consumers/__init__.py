"""Rollout workers, engines, rewards and the trainer."""
