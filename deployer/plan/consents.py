"""What `--allow` can name. There is no blanket consent."""

CONSENTS = {
    "delete-queue": "delete or replace a queue with its messages",
    "delete-exchange": "replace an exchange, which drops what is published to it meanwhile",
    "full-stop": "stop all brokers at once",
    "force-boot": "boot a Mnesia node without the peer that it waits for",
    "unmirror": "leave mirrored queues with one copy",
    "khepri": "move the metadata from Mnesia to Khepri, for good",
}
