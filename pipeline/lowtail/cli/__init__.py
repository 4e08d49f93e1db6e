"""The `lowtail` command. Anything slow to import is imported by the command that needs it."""

from __future__ import annotations

import gc
import os
import sys

from lowtail.errors import InputError, LowtailError

INTERRUPTED = 130


def main() -> None:
    """Exit with 0 on success, 2 for a fault in the input or settings, and 1 otherwise."""
    gc.set_threshold(100_000)  # importing torch makes millions of objects, and no garbage
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    from lowtail.cli import explore, export  # noqa: F401  (they add their commands)
    from lowtail.cli.commands import app

    try:
        app(prog_name="lowtail")
    except LowtailError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except SystemExit as ending:
        if ending.code == INTERRUPTED:
            print("Interrupted. Finished stages are kept.", file=sys.stderr, flush=True)
            os._exit(INTERRUPTED)  # without waiting for the threads that are still computing
        raise
    finally:
        gc.freeze()  # or exiting would visit them all again
