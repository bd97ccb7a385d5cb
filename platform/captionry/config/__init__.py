"""The typed sections of a recipe, and their YAML files. Nothing here imports PyTorch."""
