site_name: batchline
site_description: Fast, reproducible, resumable training batches for PyTorch, JAX and NumPy
site_dir: build/site
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: |
  /requirements.txt
  /site/hooks.py
  __pycache__/
not_in_nav: /files/

nav:
  - Home: index.md
  - Start:
      - tutorial.md
      - How it works: concepts.md
      - pytorch.md
  - Your data:
      - sources.md
      - images.md
      - segmentation.md
      - text.md
      - tables.md
      - arrays.md
      - audio.md
      - video.md
      - shards.md
      - remote.md
      - streams.md
  - Make batches:
      - loading.md
      - collation.md
      - samplers.md
  - Train:
      - waiting.md
      - workers.md
      - distributed.md
      - frameworks.md
  - Tools:
      - command.md
      - umap.md
  - Look up:
      - reference.md
      - benchmarks.md
      - formats.md
      - limits.md
      - changelog.md
  - Develop:
      - contributing.md
      - architecture.md

theme:
  name: material
  font: false  # nothing is fetched from another host
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra_css: [site/extra.css]
hooks: [docs/site/hooks.py]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # GitHub's anchors

plugins:
  - search:
      separator: '[\s\-,:!=\[\]()"/`]+|\.(?!\d)'
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false  # the source is read, not imported, so nothing need be compiled
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            inherited_members: true
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 1000  # signatures wrap in the browser, so no formatter is needed
            show_attribute_values: false
            docstring_section_style: list
