"""Weight versions: anchors, deltas and the chain that they form. Nothing here imports torch."""
