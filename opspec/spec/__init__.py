"""The DSL: plain frozen data, and how results are compared."""
