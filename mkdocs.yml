site_name: genericfunc
site_dir: out/site
use_directory_urls: false  # So that it can be read from a folder, with no server.
exclude_docs: /site/*.py

theme:
  name: mkdocs
  highlightjs: false  # It would be fetched from the network.
  navigation_depth: 2
extra_css: [site/style.css]

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/site/surface.py]
            docstring_style: null
            filters: public
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            preload_modules: [genericfunc, schedules, targets]
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_overloads: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Operators:
      - language.md
      - operators.md
      - library.md
      - schedules.md
      - levels.md
      - tuning.md
      - gradients.md
      - random.md
      - sparse.md
      - quantised.md
  - Models:
      - graphs.md
      - control.md
      - onnx.md
      - onnx-operators.md
      - dask.md
  - Hardware:
      - targets.md
      - dispatch.md
      - plugins.md
      - cpp.md
      - testing.md
  - Reference:
      - tvm.md
      - performance.md
      - errors.md
      - formats.md
      - glossary.md
      - architecture.md
      - contributing.md
      - extending.md
      - hardware.md
  - API:
      - api/index.md
      - api/genericfunc.md
      - api/schedules.md
      - api/targets.md
      - api/topi.md
      - api/subpackages.md
