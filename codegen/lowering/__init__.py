"""From a declaration and its compile-time choices to plans, and from those to a call program."""
