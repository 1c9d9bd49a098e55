"""From a checkpoint and a dataset folder to a first spec: what `init` needs."""
