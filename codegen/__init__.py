"""From scheduled graphs to machine code and launch plans."""
