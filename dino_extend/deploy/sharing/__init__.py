"""An add-on as a folder for the Hugging Face Hub: its model card, and the push."""
