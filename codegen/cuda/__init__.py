"""From a kernel's plan to its binary: Jinja, headers and NVRTC."""
