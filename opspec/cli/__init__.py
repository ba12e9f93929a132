"""The `opspec` command: one module for each of its subcommands."""
