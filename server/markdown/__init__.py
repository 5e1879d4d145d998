"""Markdown for the chat page."""
