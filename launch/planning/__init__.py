"""From a call's arguments to its launches. Pure functions: they need no GPU and no DSL."""
