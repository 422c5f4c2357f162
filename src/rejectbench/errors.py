"""The errors that users are meant to read."""


class BadInput(ValueError):
    """Something the user gave can't be used. The command line prints it as one line and exits with 2."""


def one_line(error: BaseException) -> str:
    """The error's message on one line, with its type unless it is ours."""
    message = " ".join(str(error).split())
    return message if isinstance(error, BadInput) else f"{type(error).__name__}: {message[:400]}"
