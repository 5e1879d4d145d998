"""How a model writes reasoning and tool calls. One `Dialect` gives the markers, the grammar and the parsers."""
