"""Arrays, the kernel registry, launchers and the two backends."""
