"""FiftyOne's App, COCO exports and zoo. FiftyOne is imported only inside the functions that use it."""
