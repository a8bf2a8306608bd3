"""Helpers that know nothing of tensors: files, caches, settings and formatting."""
