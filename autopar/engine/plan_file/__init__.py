"""What the user settles ahead of the search, and the plans that are kept on disk."""
