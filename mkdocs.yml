site_name: dubito
site_dir: build/site
use_directory_urls: false  # so that it opens from the disk, with no server
hooks: [scripts/site_hooks.py]
theme:
  name: readthedocs
  highlightjs: false  # it would come from another host

# With `--strict`, each warning fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /results/

nav:
  - README.md
  - Learn: [docs/tutorial.md, docs/choosing.md]
  - Guides: [docs/pricing.md, docs/text.md, docs/hugging-face.md, docs/c.md, docs/monitoring.md]
  - Inputs: [docs/tables.md, docs/images.md, docs/backbones.md, docs/pytorch.md]
  - Use: [docs/answers.md, docs/review.md, docs/deployment.md]
  - Reference: [docs/api.md, docs/commands.md, docs/methods.md, docs/model-format.md, CHANGELOG.md]
  - Project: [docs/figures.md, docs/benchmarks.md, docs/development.md]

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
            separate_signature: true
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
