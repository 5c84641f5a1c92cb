"""What the `tk.*` names mean. Each runs while a kernel is parsed, and appends ops to the current `Scope`."""
