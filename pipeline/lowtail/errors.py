"""The faults that lowtail reports in one message, without a traceback."""


class LowtailError(Exception):
    """Something went wrong that the message fully explains. The command exits with status 1."""


class InputError(LowtailError, ValueError):
    """A fault in the user's input or settings. The command exits with status 2.

    The message names the file, row, column or key, and the fix.
    """
