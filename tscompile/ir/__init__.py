"""A small typed graph of one model step."""
