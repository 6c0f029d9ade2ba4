site_name: Bellmax
strict: true
theme:
  name: readthedocs
  highlightjs: false
markdown_extensions: [tables, toc: { permalink: true }]
validation: { anchors: warn, omitted_files: warn }
hooks: [docs/interface.py]
exclude_docs: |
  *.py
  __pycache__
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_labels: false
            inherited_members: true
            heading_level: 3
            show_if_no_docstring: true
            extensions: [griffe_inherited_docstrings]
nav:
  - index.md
  - Training:
      - environments.md
      - baselines.md
      - imitation.md
      - constraints.md
      - choosing.md
      - exploration.md
      - suites.md
      - agents.md
      - units.md
      - sets.md
      - games.md
      - search.md
      - networks.md
      - replay.md
      - runs.md
      - commands.md
      - parts.md
      - hooks.md
      - diagnosis.md
      - tuning.md
      - tracking.md
      - export.md
      - scaling.md
      - offline.md
      - bandits.md
      - logs.md
      - migration.md
      - stable-baselines.md
      - limits.md
  - Evidence:
      - results.md
      - performance.md
  - Inside:
      - writing-an-agent.md
      - architecture.md
      - formats.md
      - reference.md
