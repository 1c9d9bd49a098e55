"""Reading, editing and writing checkpoints. Other frameworks' key names stay in this package."""
