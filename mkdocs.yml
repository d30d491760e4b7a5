site_name: trl_shared
site_description: One TorchRL replay buffer that any number of processes use at once
site_dir: build/site
strict: true
use_directory_urls: false # so that the pages also open as files
exclude_docs: |
  *.py
  __pycache__
hooks: [docs/hooks.py]
watch: [README.md, examples, trl_shared]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the site fetches nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      base_path: !relative $config_dir
      check_paths: true
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: ["docs/hooks.py:Docstrings"]
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            line_length: 80
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Start: index.md
  - surprises.md
  - Recipes:
      - recipes/producers.md
      - recipes/collectors.md
      - recipes/loading.md
      - recipes/hogwild.md
      - recipes/dataset.md
      - recipes/ray.md
      - recipes/pixels.md
      - recipes/recurrent.md
      - recipes/hindsight.md
      - recipes/language_models.md
      - recipes/stable_baselines3.md
      - recipes/machines.md
      - recipes/preemption.md
  - Guide:
      - buffers.md
      - data.md
      - sampling.md
      - episodes.md
      - without_torch.md
      - network.md
      - checkpoints.md
      - inspecting.md
      - torchrl.md
  - Reference:
      - api.md
      - troubleshooting.md
      - upgrading.md
      - comparison.md
      - benchmarks.md
  - Internals:
      - architecture.md
      - guarantees.md
      - format.md
