"""What to fix and label next: suspect labels, the choice of images to label, and the page that shows them."""
