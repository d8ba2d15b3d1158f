"""Writes the graph of a transformers model. docs/graphs.md gives the method and the file."""
