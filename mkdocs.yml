site_name: mpjax
site_description: Automatic mixed precision for JAX

nav:
  - Guides:
      - index.md
      - large-models.md
      - fp16.md
      - frameworks.md
      - debugging.md
      - serving.md
      - migrating.md
  - Reference:
      - numerics.md
      - differences.md
      - options.md
      - formats.md
      - benchmarks.md
      - architecture.md
      - api.md

theme:
  font: false # so that the site needs no network
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false
