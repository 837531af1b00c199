"""Guesses a stream's next tokens, so that one step can verify several."""
