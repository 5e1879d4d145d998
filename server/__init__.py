"""The HTTP server: protocols in front of one model, which runs in this process or on a cluster."""
