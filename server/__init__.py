"""The HTTP server: protocols in front of models, which run in this process or on a cluster."""
