"""One file for each protocol: its body as a request of the pipeline, and the reply in its shape."""
