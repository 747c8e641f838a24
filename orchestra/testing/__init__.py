"""Checks of your own callbacks and pipelines."""
