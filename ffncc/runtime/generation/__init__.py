"""Generating text with a compiled language model."""
