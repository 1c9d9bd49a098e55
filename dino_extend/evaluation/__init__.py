"""Running a detector over pictures, and scoring what it finds."""
