"""The compiler's stages in order, and their caches."""
