"""A call: reading its arguments, choosing a variant, and running its call program."""
