"""Names that only old scripts use, one family a file. They are exported at MindSpore's paths."""
