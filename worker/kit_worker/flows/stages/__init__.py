"""One module for each type of stage."""
