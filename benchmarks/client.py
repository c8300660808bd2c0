"""deployer.client against bare pika, on a quorum queue through the VIP."""

import statistics

import pika

from benchmarks.common import deployed, report, timed
from deployer.client import Publisher, Subscriber

COUNT = 10_000


def pika_publish(url, body, count):
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        for _ in range(count):
            channel.basic_publish("t", "", body, pika.BasicProperties(delivery_mode=2), mandatory=True)


def batch_publish(url, body, count):
    with Publisher(url) as publisher:
        publisher.publish_batch("t", [body] * count)


def pika_consume(url, count):
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel, left = connection.channel(), iter(range(count - 1, -1, -1))

        def handle(channel, method, properties, body):
            channel.basic_ack(method.delivery_tag)
            if not next(left):
                channel.stop_consuming()

        channel.basic_qos(prefetch_count=200)
        channel.basic_consume("t:s", handle)
        channel.start_consuming()


def client_consume(url, count):
    subscriber, left = Subscriber(url, "t", "s"), iter(range(count - 1, -1, -1))
    subscriber.run(lambda message: None if next(left) else subscriber.close())


def main():
    with deployed(vhosts={"/": {"topics": {"t": {"subscriptions": {"s": None}}}}}) as (cluster, _):
        url = cluster.credentials().amqp_url
        for size, count in ((100, COUNT), (10_000, COUNT // 5)):
            body, rounds = b"x" * size, []
            for _ in range(3):  # each round's connections land on other brokers
                blocking = timed(pika_publish, url, body, count // 10) * 10
                pika_consume(url, count // 10)
                batch, bare = timed(batch_publish, url, body, count), timed(pika_consume, url, count)
                batch_publish(url, body, count)
                rounds.append((batch, blocking, timed(client_consume, url, count), bare))
            batch, blocking, consuming, bare = map(statistics.median, zip(*rounds, strict=True))
            report(f"{count:,} x {size} B in batches, against blocking confirms", batch, blocking, ">=5")
            report(f"{count:,} x {size} B consumed, against bare pika", consuming, bare, ">=0.8")


if __name__ == "__main__":
    main()
