"""Clients that we did not write, through the VIP and across a failover."""

import asyncio
import queue
from urllib.parse import urlsplit

import aio_pika
import kombu
import kombu.pidbox
import paho.mqtt.client as mqtt

from tests.lab import eventually


def test_kombu_aio_pika_and_mqtt_carry_on(shared, mq_cluster, mq_vhost):
    tasks, received = kombu.Queue("tasks", kombu.Exchange("tasks"), "tasks"), queue.SimpleQueue()
    celery = kombu.Connection(mq_vhost.amqp_url, transport_options={"confirm_publish": True})

    def kombu_round(text):
        celery.Producer().publish(text, exchange="tasks", routing_key="tasks", declare=[tasks], retry=True)
        message = celery.ensure(tasks, lambda: tasks(celery.default_channel).get(no_ack=True))()
        assert message.payload == text
        # Celery's remote control makes transient queues, which older versions share.
        for exclusive in (True, False):
            mailbox = kombu.pidbox.Mailbox("celery", type="fanout", queue_exclusive=exclusive)(celery)
            mailbox.get_queue(f"worker-{text}-{exclusive}")(celery.default_channel).declare()

    phone = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, "phone", clean_session=False)
    phone.username_pw_set(f"{mq_vhost.name}:{mq_cluster.username}", mq_cluster.password)
    phone.reconnect_delay_set(1, 1)
    phone.on_connect = lambda client, *_: client.subscribe("news", qos=1)
    phone.on_subscribe = lambda *_: received.put(b"subscribed")
    phone.on_message = lambda client, data, message: received.put(message.payload)
    phone.connect("127.0.0.1", urlsplit(shared.json("status")["urls"]["mqtt"]).port)
    phone.loop_start()

    def mqtt_round(text):
        eventually(phone.is_connected)
        phone.publish("news", text, qos=1)
        assert text.encode() in iter(lambda: received.get(timeout=30), None)

    async def story():
        async with await aio_pika.connect_robust(mq_vhost.amqp_url, reconnect_interval=0.2) as connection:
            channel, inbox = await connection.channel(), asyncio.Queue()
            await (await channel.declare_queue("async", durable=True)).consume(inbox.put, no_ack=True)

            async def all_rounds(text):
                await asyncio.to_thread(kombu_round, text)
                await asyncio.to_thread(mqtt_round, text)
                await channel.ready()
                await channel.default_exchange.publish(aio_pika.Message(text.encode()), "async")
                assert (await asyncio.wait_for(inbox.get(), 30)).body == text.encode()

            await all_rounds("before")
            for name in ("tasks", "async", "mqtt-subscription-phoneqos1"):
                assert len(shared.queue(name, mq_vhost.name)["members"]) == 3
            with mq_cluster.kill_leader("tasks"), mq_cluster.move_vip():
                await asyncio.wait_for(reconnected(connection), 30)
                await all_rounds("after")

    async def reconnected(connection):
        again = asyncio.Event()
        connection.reconnect_callbacks.add(lambda *_: again.set())
        await again.wait()

    try:
        assert received.get(timeout=10) == b"subscribed"
        asyncio.run(story())
    finally:
        phone.disconnect()
        phone.loop_stop()
        celery.release()
