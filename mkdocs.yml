site_name: Orchestra
strict: true
use_directory_urls: false  # so the built site opens from the disk
site_dir: build/manual
exclude_docs: |
  *.py
  __pycache__/
hooks:
  - docs/link_repository.py

theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from the network
  navigation_depth: 3

extra_css:
  - manual.css

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            inherited_members:  # from private bases
              [state_dict, load_state_dict, stop, step, compute_loss, training_step, accelerator]
            filters: ["!^_"]
            members_order: source
            docstring_section_style: list
            merge_init_into_class: true
            separate_signature: true
            show_labels: false
            docstring_options:
              warn_missing_types: false
              returns_named_value: false
              returns_multiple_items: false

nav:
  - Start here: index.md
  - Tutorial: tutorial.md
  - How to train:
      - training.md
      - own-loop.md
      - transformers.md
      - recipes.md
      - callbacks.md
      - trackers.md
      - distributed.md
      - jax.md
      - hapi.md
      - moving.md
      - plugins.md
  - How to survive and debug:
      - surviving.md
      - buckets.md
      - drill.md
      - testing.md
      - inspecting.md
      - going-back.md
  - How to load data:
      - datasets.md
      - files.md
      - images.md
      - feedback.md
      - tuning.md
  - Explanation:
      - resuming.md
      - checks.md
      - pipelines.md
      - events.md
      - architecture.md
      - performance.md
  - Reference:
      - glossary.md
      - reference.md
      - reference-dataset.md
      - reference-events.md
      - reference-hapi.md
      - reference-testing.md
      - format.md
