site_name: handful
site_description: Few-shot image classification on a CPU, and a library for few-shot research.
# Links to .html files work without a web server.
use_directory_urls: false

theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.indexes
    - navigation.sections
    - navigation.tabs
    - search.highlight
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            # Static analysis only, so the build does not import torch.
            allow_inspection: false
            docstring_style: google
            docstring_section_style: list
            # Docstrings omit types, and related parameters share an entry ("steps, rate: ...").
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false

nav:
  - Home: README.md
  - Guides:
      - Classification:
          - guides/install.md
          - guides/classify.md
          - guides/label.md
          - guides/zero-shot.md
          - guides/anomaly-detection.md
          - guides/report.md
      - Deployment:
          - guides/models.md
          - guides/export.md
          - guides/python.md
          - guides/services.md
          - guides/ray.md
      - Research:
          - guides/training.md
          - guides/evaluation.md
          - guides/tables.md
          - guides/extending.md
  - Reference:
      - reference/commands.md
      - reference/api.md
      - reference/files.md
      - reference/images.md
      - reference/formats.md
      - reference/confidence.md
      - reference/encoders.md
      - reference/methods.md
      - reference/recipes.md
      - reference/datasets.md
      - reference/figures.md
      - reference/glossary.md
  - Benchmarks:
      - benchmarks/README.md
      - benchmarks/accuracy.md
      - benchmarks/calibration.md
      - benchmarks/active-learning.md
      - benchmarks/zero-shot.md
      - benchmarks/anomaly-detection.md
      - benchmarks/methods.md
      - benchmarks/performance.md
  - Reproductions:
      - results.md
      - results/method.md
      - results/leaderboard.md
      - results/omniglot.md
      - results/team.md
      - results/relation.md
      - results/tadam.md
      - results/gcr.md
      - results/metagan.md
      - results/maml.md
      - results/reptile.md
      - results/mann.md
      - results/meta-lstm.md
  - Architecture: architecture.md
