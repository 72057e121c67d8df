"""A draft table only saves time, so failing to write it must not cost any answers."""

from mmdecode.jobs.worker import Worker


class TableTolerantWorker(Worker):
    """Goes on answering when the table cannot be saved, and keeps the error for its owner to tell at the end."""

    table_error: OSError | None = None  # of the latest attempt

    def save_table(self) -> None:
        try:
            super().save_table()
        except OSError as error:
            self.table_error = error
        else:
            self.table_error = None
