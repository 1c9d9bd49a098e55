"""Retention for a LightningModule and a Dataset of the user's own, with no spec."""
