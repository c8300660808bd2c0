"""Publishes only what a database transaction has committed."""

import base64
import dataclasses
import itertools
import json
import sys
import time
from typing import Any

from deployer.client.message import ClientError, Message
from deployer.client.publisher import Publisher

_TABLE = "mqdeploy_outbox"
_MARKS = {"qmark": ["?"] * 4, "numeric": [":1", ":2", ":3", ":4"], "named": [":1", ":2", ":3", ":4"]}


class Outbox:
    """A table on the caller's DB-API connection."""

    def __init__(self, connection: Any) -> None:
        self._connection, self._last = connection, 0
        drivers = (sys.modules[kind.__module__.partition(".")[0]] for kind in type(connection).__mro__)
        self._marks = _MARKS.get(next((it.paramstyle for it in drivers if hasattr(it, "paramstyle")), ""), ["%s"] * 4)

    def create_table(self) -> None:
        columns = "id VARCHAR(255) NOT NULL, added BIGINT NOT NULL, topic VARCHAR(255) NOT NULL, message TEXT NOT NULL"
        self._connection.cursor().execute(f"CREATE TABLE IF NOT EXISTS {_TABLE} ({columns}, PRIMARY KEY (added, id))")
        self._connection.commit()

    def add(self, topic: str, body: Any, **fields: Any) -> str:
        """Within the caller's transaction. Takes the fields of `Publisher.publish`, and returns the message's id."""
        message = Message.of(body, **fields)
        stored = json.dumps(dataclasses.asdict(message) | {"body": base64.b64encode(message.body).decode()})
        self._last = max(time.time_ns(), self._last + 1)
        insert = f"INSERT INTO {_TABLE} (id, added, topic, message) VALUES ({', '.join(self._marks)})"
        self._connection.cursor().execute(insert, (message.id, self._last, topic, stored))
        return message.id

    def relay(self, publisher: Publisher) -> int:
        """Publish and delete the committed rows, between transactions. After a crash, some go again with their ids."""
        if self._in_transaction():
            raise ClientError("The connection may be in a transaction; end that, or relay on a connection of its own.")
        cursor, count = self._connection.cursor(), 0
        while True:
            cursor.execute(f"SELECT added, id, topic, message FROM {_TABLE} ORDER BY added LIMIT 1000")
            rows = cursor.fetchall()
            for topic, same in itertools.groupby(rows, lambda row: row[2]):
                stored = [json.loads(row[3]) for row in same]
                publisher.publish_batch(
                    topic, [Message(**it | {"body": base64.b64decode(it["body"])}) for it in stored]
                )
            delete = f"DELETE FROM {_TABLE} WHERE added = {self._marks[0]} AND id = {self._marks[1]}"
            if rows:
                cursor.executemany(delete, [(row[0], row[1]) for row in rows])
            self._connection.commit()
            if not rows:
                return count
            count += len(rows)

    def _in_transaction(self) -> bool:
        """DB-API has no word for it, so each driver has its own."""
        connection = self._connection
        if hasattr(connection, "in_transaction"):
            return bool(connection.in_transaction)
        if hasattr(getattr(connection, "info", None), "transaction_status"):
            return bool(connection.info.transaction_status)
        return bool(connection.server_status & 1) if hasattr(connection, "server_status") else self._last > 0
