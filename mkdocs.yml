site_name: Bellmax
strict: true
theme:
  name: readthedocs
  highlightjs: false
markdown_extensions: [tables, toc: { permalink: true }]
validation: { anchors: warn, omitted_files: warn }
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
            inherited_members: true
            heading_level: 3
            members_order: source
            # An agent's functions matter only to those who write one.
            filters: ["!^_", "!^(init|model|critic_trunks|critic_loss|objection|resolved|trainable|descend|follow|build|compare|collection|batch_shape)$"]
nav:
  - index.md
  - Training:
      - environments.md
      - suites.md
      - agents.md
      - networks.md
      - replay.md
      - runs.md
      - export.md
      - scaling.md
      - offline.md
      - bandits.md
      - migration.md
  - Evidence:
      - results.md
      - performance.md
  - Inside:
      - writing-an-agent.md
      - architecture.md
      - formats.md
      - reference.md
