"""PTX as data: the parser, control flow, and number formats. Nothing here runs a thread."""
