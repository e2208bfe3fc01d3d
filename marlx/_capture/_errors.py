"""Why a call cannot be replayed."""


class NotReplayable(Exception):
    """No recording of this call would be right. The text says why, and at which line."""


class OtherPath(Exception):
    """This time the function would not do what was recorded. Nothing has been written."""

    def __init__(self, reason: str, has_computed: bool = True) -> None:
        super().__init__(reason)
        self.has_computed = has_computed
