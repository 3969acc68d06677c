class TransomError(Exception):
    """A mistake that the user can mend. The message is one line, with the cause and the remedy."""
