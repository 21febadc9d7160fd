"""PyTorch's dry run. These modules import PyTorch, so they are loaded only once the user has."""
