"""Offline work on a run's archive."""
