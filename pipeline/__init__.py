"""The durable core: the queue, its journal, packs, weight versions and the archive."""
