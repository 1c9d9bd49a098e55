"""Against catastrophic forgetting: one strategy per mode, the teacher, pseudo-labels, and weight averaging."""
