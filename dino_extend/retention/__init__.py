"""Against catastrophic forgetting: one strategy per mode, the teacher, pseudo-labels, weight averaging, the refit."""
