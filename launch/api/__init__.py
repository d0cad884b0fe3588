"""The public calls and their value types. Import them from `launch`."""
