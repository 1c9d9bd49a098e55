"""The adapter to Hugging Face transformers' detectors. That library owns the models and their losses."""
