"""Graph capture: tracing a Python function, with a small source rewrite for control flow, as in AutoGraph."""
