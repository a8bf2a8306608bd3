"""The compiler and the runtime. Private: scripts import none of it."""
