"""Back ends: each turns IR into a result."""
