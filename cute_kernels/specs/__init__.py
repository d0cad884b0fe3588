"""What each kernel is specialised on, and the parameters that it takes. Importing these needs no DSL."""
