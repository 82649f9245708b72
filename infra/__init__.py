"""Outside systems: logs, files, HTTP and processes. Nothing here knows of reinforcement learning."""
