"""One stage of a plan to a file: its node and its cursor."""
