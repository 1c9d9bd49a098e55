"""The one exception that users are meant to see."""


class DinoExtendError(Exception):
    """A problem that the user can fix. The message names the file, the value and the fix."""
