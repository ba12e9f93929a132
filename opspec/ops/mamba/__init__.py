"""Mamba-2's recurrence: scans over sequences, and steps over one token."""
