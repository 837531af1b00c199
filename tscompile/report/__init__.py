"""`tscompile inspect --html`: the facts that a build records for it, and the page."""
