"""Internal: the HTML page of `orchestra report`."""
