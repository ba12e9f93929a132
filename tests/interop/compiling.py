def compiled(function, device, **options):
    """Inductor needs a C++ compiler on the CPU, and adds nothing to what is tested there."""
    import torch

    return torch.compile(function, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager", **options)
