"""One module per command; each holds the documented function that the CLI calls."""
