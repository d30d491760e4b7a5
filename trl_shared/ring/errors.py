"""Outcomes that the layer above tells apart. Users meet them as their built-in bases."""


class Conflict(RuntimeError):
    """A conditional write found the ring changed, and wrote nothing."""


class DeadSlot(IndexError):
    """A slot holds no row: it is past the end, or the buffer was emptied."""


class Outgrown(RuntimeError):
    """The schema has gained columns that this call lacks. Refresh it, and call again."""


class ReceiptExpired(RuntimeError):
    """Whether a remote writer's batch is in the ring can no longer be told. Nothing was written."""


class AlreadyWritten(Exception):
    """A receipt shows that a ranked ring has had this batch."""


class Limited(RuntimeError):
    """Others have used the room or the rows that the limit allowed. Nothing was changed."""


class NoRows(RuntimeError):
    """There is nothing to sample or index. Users meet it as TorchRL's RuntimeError."""

    def __init__(self, message: str, count: int = 0) -> None:
        super().__init__(message)
        self.count = count  # how many transitions a limit would have had to allow


class ShutDown(RuntimeError):
    """Some process has ended the run."""

    def __init__(
        self,
        message: str = "the buffer has been shut down: no more rows can be written or waited for, "
        "but those it holds can still be read. A later run can reopen it with resume_from=",
    ) -> None:
        super().__init__(message)


def no_rows_to_sample() -> NoRows:
    return NoRows(
        "Cannot sample from an empty storage. To wait for rows, use sample(wait=True). Processes "
        "that each build their own storage share it only if they give it one name= or path=."
    )


def edit_timeout(seconds: float | None) -> TimeoutError:
    return TimeoutError(f"for {seconds} s, other edits kept coming first; edit fewer rows at once")


def too_large_to_send() -> ValueError:
    return ValueError("new keys have made this batch too large to send; write it again")


class NoRoom(TimeoutError):
    """A write's time ran out while a limit held it back."""


class ArenaFull(Exception):
    """A queue's `heap_size` has no room for a write, beside the rows that are still to be taken."""


def closed_handle() -> ValueError:
    return ValueError("this handle on the buffer is closed; attach or unpickle another")
