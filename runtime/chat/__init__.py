"""The conversation layer: messages in, a prompt out; tokens in, an answer out."""
