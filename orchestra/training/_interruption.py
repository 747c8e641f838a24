"""`Interruption`: how an attempt leaves the loop in good order, before the run is finished."""

TIME_LIMIT = "time limit"
ROLLBACK = "rollback"


class Interruption(BaseException):
    """It is no Exception, so that it passes the handlers in users' code. Users never get one."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause
