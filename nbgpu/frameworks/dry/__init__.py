"""What a dry run needs in any framework."""
