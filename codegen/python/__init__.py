"""Straight-line Python for one call program: the launchers that eager calls run."""
