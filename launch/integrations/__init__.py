"""The layer behind other libraries' interfaces. Importing a module here is what turns it on."""
