"""The search for training settings. `commands.tune` imports `search` once it knows that Optuna is there."""
