"""Every text model of the installed transformers, built tiny and held against plain PyTorch."""
