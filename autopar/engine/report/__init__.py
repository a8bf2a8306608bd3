"""A plan as text, data and HTML, beside the baselines."""
