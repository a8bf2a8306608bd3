"""Hang detection: a dead or stalled rank ends the job, with its name."""
