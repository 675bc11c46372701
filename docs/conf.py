"""The Sphinx configuration of the manual. `make docs` builds it."""

from importlib import metadata

project = "lapsight"
release = metadata.version(project)
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
default_role = "code"
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_inherit_docstrings = False
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"
html_theme = "furo"
html_show_copyright = False
html_copy_source = False
