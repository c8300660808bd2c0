"""The errors that users see. Each message gives the place, the cause and the remedy."""


class Failure(Exception):
    """The command failed, or was refused as unsafe."""

    exit_code = 1


class BadInput(Failure):
    """The spec, a file that it names or an argument is wrong. Nothing was changed."""

    exit_code = 2


class Unreachable(Failure):
    """A host, an engine or a broker did not answer."""
