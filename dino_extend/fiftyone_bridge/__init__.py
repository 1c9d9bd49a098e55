"""FiftyOne as a data source and as a viewer. It is imported only inside the functions that use it."""
