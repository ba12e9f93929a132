"""Checked memory, the race detector, and the checks that follow values through registers."""
