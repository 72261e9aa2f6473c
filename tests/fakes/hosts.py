"""What the tests of the launchers share. Their hosts are loopback addresses behind a fake ssh."""

import io
import shlex
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

ROOT = Path(__file__).parents[2]
FAKES = ROOT / "tests/fakes"
HOSTS = "127.0.0.1", "127.0.0.2"
AWKWARD = "a b\t'c' \"d\" $HOME `e` $(f) ;*\\\n!é"
reusing_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
texts = st.text(st.sampled_from(AWKWARD + "-=~#&|") | st.characters(codec="utf-8", min_codepoint=1))


def call(main, *arguments):
    """Runs a command in this process, for its status, output and messages."""
    status, out, err = 0, io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        try:
            main(list(arguments))
        except SystemExit as stop:
            status = stop.code
    out.flush()
    return status, out.buffer.getvalue().decode(), err.getvalue()


def remote_words(dry_run):
    """For each host, the words of the command that it is sent."""
    words = shlex.split(dry_run)
    return {words[i + 1]: shlex.split(words[i + 2]) for i, w in enumerate(words) if w == "--"}
