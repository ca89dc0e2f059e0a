"""The HTTP server of the labelling page, and the HTML report."""
