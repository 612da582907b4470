"""Mistakes that the user can put right."""

from importlib.util import find_spec


class UserError(Exception):
    """The command line prints these without a traceback."""


def require_extra(extra: str, *packages: str) -> None:
    if not all(map(find_spec, packages)):
        names = " ".join(packages).replace("_", "-")
        raise UserError(f'this needs the {extra} extra: pip install {names} (in a clone: ".[{extra}]")')
