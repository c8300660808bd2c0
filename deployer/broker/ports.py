"""The brokers' listeners."""

from dataclasses import dataclass

EPMD = 4369
DISTRIBUTION = 25672
METRICS = 15692


@dataclass(frozen=True)
class Protocol:
    name: str
    plain: int
    secure: int
    plugin: str | None = None


PROTOCOLS = (
    Protocol("amqp", 5672, 5671),
    Protocol("management", 15672, 15671),
    Protocol("mqtt", 1883, 8883, "rabbitmq_mqtt"),
    Protocol("stomp", 61613, 61614, "rabbitmq_stomp"),
    Protocol("stream", 5552, 5551, "rabbitmq_stream"),
    Protocol("web-mqtt", 15675, 15676, "rabbitmq_web_mqtt"),
    Protocol("web-stomp", 15674, 15673, "rabbitmq_web_stomp"),
)
