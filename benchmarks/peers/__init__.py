"""Times the layer beside other libraries'. docs/performance.md has the commands and the method."""
