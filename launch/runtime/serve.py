"""The main loop of a worker process. It is run by path, so it imports only what its requests name."""

import os
import pickle
import pkgutil
import sys
import traceback


def main() -> None:
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the work prints must stay out of the replies
    sys.path[:] = pickle.load(requests)
    while requests.peek(1):
        try:
            function, arguments = pickle.load(requests)
            reply = (True, pkgutil.resolve_name(function)(*arguments))
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
            reply = (False, (cause, traceback.format_exc()))
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()
