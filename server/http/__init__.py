"""Connections and the life of one HTTP request, whatever its protocol."""
