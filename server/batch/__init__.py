"""OpenAI's batch format: a file of requests in, and a file of their replies out."""
