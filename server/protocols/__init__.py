"""One module a protocol, each a translation to the conversation layer's `Job` and from its answers."""
