"""A training run: its model, its folder, and the loop that each rank runs."""
