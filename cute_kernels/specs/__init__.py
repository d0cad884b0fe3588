"""What each kernel is specialised on and what it takes. Plain Python: importable with no DSL."""
