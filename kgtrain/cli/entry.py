"""What every command does around its work: messages, errors and exit status."""

import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kgtrain.errors import Interrupted, KgtrainError
from kgtrain.garbage import collect_rarely
from kgtrain.terminal.messages import messages


@contextmanager
def command(name: str) -> Iterator[None]:
    collect_rarely()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may lack the script of a name
        sys.stdout.reconfigure(errors="backslashreplace")
    with messages(), exit_on_error(name):
        yield


@contextmanager
def exit_on_error(name: str) -> Iterator[None]:
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`; Python would try the pipe again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + 13)  # as if by SIGPIPE
    except (KgtrainError, OSError, MemoryError) as error:
        sys.stderr.write(f"{name}: error: {str(error) or 'out of memory'}\n")  # whole, among ranks
        sys.exit(1)
    except KeyboardInterrupt as stop:
        with suppress(OSError):  # the signal may have ended the reader too
            sys.stderr.write(f"{name}: interrupted\n")
        sys.exit(128 + (stop.signal if isinstance(stop, Interrupted) else signal.SIGINT))
