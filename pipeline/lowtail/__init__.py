"""Offline, risk-sensitive reinforcement learning from a table of past decisions."""
