"""Data sets, recipes, fitting, evaluation, export and the `mcn-train` command."""
