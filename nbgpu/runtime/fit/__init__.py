"""Whether work will fit on the card, told by dry runs."""
