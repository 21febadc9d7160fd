"""Lends the card while the notebook is idle."""
