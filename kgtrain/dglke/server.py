"""`dglke_server`."""

import argparse
import sys
from collections.abc import Sequence

_REPLACED = (
    "kgtrain needs no servers, so this starts none: each rank of dglke_client serves its own part "
    "of the tables. Run dglke_client on every machine of --ip_config, or dglke_dist_train on one."
)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("dglke_server", "%(prog)s [any flags]", _REPLACED)
    _, rest = parser.parse_known_args(argv)
    # It succeeds, so that a script which starts its servers and then a client still works.
    print(f"note: {_REPLACED}" + " These flags have no effect." * bool(rest), file=sys.stderr)


if __name__ == "__main__":
    main()
