"""Answering every record of a file."""
