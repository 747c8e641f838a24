"""Pipelines that are drawn as plain data, and the code that builds them."""
