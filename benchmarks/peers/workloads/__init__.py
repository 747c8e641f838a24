"""One module for each workload. A contender imports its own tool, so no other is in its process."""

import importlib

NAMES = (
    "loop",
    "arrays",
    "rowmap",
    "generator",
    "jpeg",
    "gil",
    "seek",
    "corpus_start",
    "corpus_shuffled",
    "corpus_in_order",
    "corpus_bytes",
    "corpus_packs",
    "save_stall",
    "imports",
    "digits",
    "distilgpt2",
    "goodput",
)


def load(name):
    return importlib.import_module(f"{__name__}.{name}").WORKLOAD
