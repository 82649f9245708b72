"""Records, events, the Arrow schema and the config. Nothing here does I/O."""
