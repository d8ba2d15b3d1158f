"""Writes the graph of a transformers model. docs/formats.md describes the file."""
