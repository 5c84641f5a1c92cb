"""The page that `tkdsl explain --html` writes."""
