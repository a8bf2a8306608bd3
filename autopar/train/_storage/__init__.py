"""The formats of checkpoints, and how ranks write and read them together."""
