"""The main loop of a worker process. It is run by path, so it imports only what its requests name."""

import pickle
import pkgutil
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection


def main() -> None:
    """Serves the socket that the first argument names. Start-up hooks may use the standard streams."""
    parent = Connection(int(sys.argv[1]))
    sys.path[:] = parent.recv()
    with suppress(EOFError):
        while request := parent.recv_bytes():
            try:
                function, arguments = pickle.loads(request)
                reply = (True, pkgutil.resolve_name(function)(*arguments))
            except Exception as error:
                cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
                reply = (False, (cause, traceback.format_exc()))
            parent.send(reply)


if __name__ == "__main__":
    main()
