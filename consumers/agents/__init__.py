"""Episodes of several turns: tools, environments, custom rollouts, and agents behind the gateway."""
