"""Removes the names that identify the user and the machine."""

import contextlib
import os
import pwd
import re
import socket
from pathlib import Path

from . import REPOSITORY_ROOT


def redact_text(text: str) -> str:
    host_name = socket.gethostname()
    replacements = dict.fromkeys([host_name, host_name.partition(".")[0]], "[host]")
    user_names = [os.environ.get(name, "") for name in ("USER", "LOGNAME", "SUDO_USER")]
    homes = [os.environ.get("HOME", "")]
    # A container's user may have no entry.
    with contextlib.suppress(KeyError):
        entry = pwd.getpwuid(os.getuid())
        user_names.append(entry.pw_name)
        homes.append(entry.pw_dir)
    replacements |= dict.fromkeys(user_names, "[user]")
    for home in filter(None, homes):
        for path in (Path(home), Path(home).resolve()):
            replacements[str(path).rstrip("/")] = "~"
    replacements[str(REPOSITORY_ROOT)] = "."
    # The longest first, since the repository may be in the home directory.
    names = sorted(filter(None, replacements), key=len, reverse=True)
    # A path may follow a letter, as in `-I/home/name`.
    pattern = "|".join(
        ("" if name.startswith("/") else "(?<![A-Za-z0-9])") + re.escape(name)
        for name in names
    )
    return re.sub(
        f"(?:{pattern})(?![A-Za-z0-9])", lambda match: replacements[match[0]], text
    )
