"""Python source to array-stage IR, with diagnostics."""
