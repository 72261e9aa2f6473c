"""`kgtrain serve`: a JSON API and the explorer, on FastAPI and uvicorn."""

import os
import socket
from collections.abc import Callable, Sequence
from contextlib import closing
from importlib.util import find_spec
from ipaddress import ip_address
from pathlib import Path

from threadpoolctl import threadpool_limits

from kgtrain.api import TOKEN_VARIABLE
from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.inference.model import StoredModel

_SHORTEST_TOKEN = 16
_LAST_REQUESTS = 10  # seconds that they have to end, once it is told to stop


def serve(
    model: StoredModel,
    path: Path | None,
    opened: Callable[[Path], StoredModel],
    host: str,
    port: int,
    allowed_hosts: Sequence[str],
) -> None:
    """When the model at `path` is replaced, the new one is `opened`."""
    for name in ("fastapi", "uvicorn"):
        require(bool(find_spec(name)), "the server needs two packages: pip install fastapi uvicorn")
    import uvicorn

    from kgtrain.api.server.guard import Guard
    from kgtrain.api.server.routes import application
    from kgtrain.api.server.service import Service

    require(0 <= port < 1 << 16, f"--port must be from 0 to 65535, not {port}")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        is_local = ip_address(address[0]).is_loopback
        token = _token(is_needed=not is_local or bool(allowed_hosts))
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise KgtrainError(f"cannot listen on --host {host!r} --port {port}: {reason}") from None
    # Requests share the cores, which BLAS's own threads would take up while they wait.
    with listener, threadpool_limits(1, "blas"), closing(Service(model, path, opened)) as service:
        del model  # which must be freed when it is replaced
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        names = [host, *allowed_hosts, *([] if is_local else [socket.gethostname()])]
        config = uvicorn.Config(
            Guard(application(service), names, token),
            log_config=None,
            access_log=False,  # whose lines would hold the users' questions
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=_LAST_REQUESTS,
        )
        shown = socket.gethostname() if ip_address(address[0]).is_unspecified else host
        url = f"http://{f'[{shown}]' if ':' in shown else shown}:{listener.getsockname()[1]}"
        log.info(f"The explorer is at {url}/ and the API at {url}/docs. Ctrl-C stops them.")
        uvicorn.Server(config).run([listener])


def _token(is_needed: bool) -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    advice = f"set {TOKEN_VARIABLE} to a secret of {_SHORTEST_TOKEN} or more ASCII characters"
    require(bool(token) or not is_needed, f"other machines could reach this server: {advice}")
    is_sound = len(token) >= _SHORTEST_TOKEN and token.isascii() and token.isprintable()
    require(is_sound or not token, advice)
    return token
